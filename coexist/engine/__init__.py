"""Resolves options to a spec, reserves for it, and runs calls under a supervisor. Runs in the caller.

    options + config + function --resolve_spec--> WorkerSpec --Engine.reserve--> reservation
    Client --PackedCall--> Supervisor(spec, reservation) --> the worker process

`base` defines engines and supervisors. `local` and `ray` implement them, and `allocation` chooses between the two.
"""
