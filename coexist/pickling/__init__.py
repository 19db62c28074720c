"""Turns values, code and exceptions into payloads and back. Runs in both the caller and the worker.

Start at `payloads.pack`, which runs a `CodePickler`, and `payloads.unpack`. There is no unpickler class: a pickle names
the functions that rebuild its contents, and plain `pickle.loads` calls them.

                    in the sender                               in the receiver
    a value         payloads -> code -> values -> arrays        arrays, values
    a function      payloads -> code -> modules, guests         rebuild -> namespaces -> bindings
    a class         payloads -> code -> classes -> guests       rebuild -> bindings
    an exception    exceptions -> payloads                      exceptions
    a channel item  items -> payloads                           items

A function or class goes *by reference*, as a name to import, where the receiver may import its module. Otherwise it
goes *by value*, and its globals go into a *shadow module* that takes the place of the real one in the receiver. A
global or class attribute that would import a guest framework is sent *lazily*: it stays pickled until it is read.

Three shortcuts make a warm call quick. `fastpath` packs numbers, text, arrays and tensors with no pickler, `nested`
packs containers and records of those with a light one, and `call_cache` reuses the pickle of an unchanged function.

The rest each do one job:

    class_hooks     creating a class without running its metaclass and `__init_subclass__` again
    enums           an enum's members
    registrations   making the receiver's libraries know a class, by `registries` and by adapters
    registries      the entries that a class or an object has in a library's containers
    instances       what an object's own pickle leaves out, after `trials` has shown that it can be sent
    subclasses      subclasses of scalars and arrays
    tensors         which framework's type a tensor arrives as
    gradients       the warning for a tensor that leaves its graph behind
    files, memmaps  open files, and arrays that write to a file
    identities      tokens that make a function or class the same object in every message
    originals       keeping those alive in the caller while a worker has copies
    error_types     an exception's state, and errors that are both coexist's and the original's type
    flat            payloads that pass through a process unopened
    frames          a traceback as plain data
    diagnosis       the message that says which part of a value could not be pickled
    hints, generics annotations, type aliases and type parameters
    nesting         how deep a value may be
    numpy_versions  the objects that need help to cross between NumPy 1 and 2
    by_reference    the public `by_reference`, with `reference_proxy`, `exports`, `sharing` and `fetched_arrays`
    convert         the public `convert`, which changes tensors' framework within one process
"""
