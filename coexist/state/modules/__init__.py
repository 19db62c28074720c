"""Gives a worker what the script has assigned or changed in the modules that the worker imports.

The script may have changed a module before it imported coexist, so nobody knows what a fresh import gives. The caller
therefore describes all that a call can reach, and the worker compares that with its own objects. It changes them in
place, so that every reference to them stays true, and leaves alone whatever the caller has not changed since last time.

    in the caller                                            in the worker
    sender -> capture -> leaves    --- `records.State` -->   receiver -> merging -> replacing
              entries.fetch        <-- for a large value ---------------------------/

    findings, patches   what the user's statements may set in any module
    reach               the members of the user's modules that a call may use
    kinds               which values are updated in place, and which are replaced whole
    local_values        the values that each process computes for itself
    digests             a checksum that is the same in every process
    watch               tells a warm call that nothing has changed
    entries, twins      each side's record of the objects
"""
