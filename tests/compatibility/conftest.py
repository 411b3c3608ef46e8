collect_ignore = ["stored_modules"]
