"""A typed client for a Seamline server. It imports none of the pipeline."""

from seamline.distributions import explaining_missing_packages

with explaining_missing_packages():
    from seamline.client import tokens
    from seamline.client.client import Client
    from seamline.client.transfer import Transfer

__all__ = ["Client", "Transfer", "tokens"]
