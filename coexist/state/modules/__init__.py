"""Gives a worker what the script has assigned or changed in modules that the worker imports.

    caller                                                                     worker
    sender ─> capture ─> digests          `records.State`, ahead of a call ─>  receiver ─> merging ─> digests
           └> patches, analysis.plugins   <─ `sender.fetch`, for large values ─┘

The script may have changed a module before it imported coexist, so nobody knows what a fresh import gives. The caller
therefore describes all that the call can reach, and the worker compares that with its own objects. It changes them in
place, so that every reference to them stays true, and leaves alone whatever the caller has not changed since last time.
"""
