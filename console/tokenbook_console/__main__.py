from tokenbook_console.launch import main

main()
