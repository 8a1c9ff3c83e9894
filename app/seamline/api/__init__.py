"""Routes and access, and the processes of `seamline serve` and `seamline worker`."""
