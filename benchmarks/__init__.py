from tokenbook_console.launch import configure_allocators

configure_allocators()  # as the `tokenbook` command does
