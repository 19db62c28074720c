"""Finds out what a function uses, without running it. Runs in whichever process pickles.

    detection     which frameworks a function needs, and which ones unpickling a value would import
    plugins       the modules that register something with a library as they are imported
    setters       the settings that the user's code makes in libraries, with `stores` to read a setter's source
    reach         whether a function can reach any library but NumPy
    assignments   the statements that change an attribute, an item or a global
    program       the user's own code: the script, its modules and a notebook's cells
    references    what one function, class or value refers to directly
    origins       whether a module is the user's or a library's, and whether a worker may import it
    bytecode      the names that a code object reads
    graph         the items and attributes of a container or an instance
    imports       what importing a module would import, read from its source

Each module uses only those below it.
"""
