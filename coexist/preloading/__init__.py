"""Imports a function's libraries once, so that its later workers start with them.

An import cannot be undone, and other functions must not see it. So it is made in a *preloader*, which is a fork of the
fork server, or of another preloader. That keeps a *spare* forked, which the fork server adopts and makes a worker.

    fork server --- forks ---> preloader: imports, and checks what that does
         |                         | forks twice, ahead of the next request
         '---- its descriptors --> spare --> worker: records what it still has to import

    in a worker        recorder      records the imports of libraries, and warns of a setting that came too late
    in a fork server   preloaders    chooses, starts and drops preloaders
                       plans         what has been learned about one function
                       handles       the handle on one preloader and its spare
    in a preloader     program       its loop, and the forking of spares
                       importing     the imports
                       checks        whether each is safe to share
                       generators    what each does with the global random generators
                       spies         what each reads
    in both            digests       a checksum of a module's settings
                       effects       what an import has read and changed

The caller's part is in process/preloads.py, and protocol/imports.py has what the processes tell each other.
"""
