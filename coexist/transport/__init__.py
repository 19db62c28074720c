"""Moves values between processes: small ones through a socket, array bytes through shared memory."""
