// Runs before the first paint. Without a stored theme, the style sheet uses the system's color scheme.
if (localStorage.getItem("tokenbook.theme")) document.documentElement.dataset.theme = localStorage.getItem("tokenbook.theme");
