"""Bearer tokens from OpenID Connect providers, and the project and role that their claims earn."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
import jwt

from seamline.api.settings import Grant, OidcProvider, check_provider_url, claim_text
from seamline.errors import ForbiddenError, UnauthenticatedError, UnavailableError
from seamline.schema.access import Caller

logger = logging.getLogger(__name__)

# No shared-secret algorithm: with one, a provider's public key would sign tokens.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_CLOCK_SKEW_SECONDS = 30
_TIMEOUT_SECONDS = 5
# How often an unknown key id may make us ask the provider again.
_REFETCH_SECONDS = 5


class Verifier:
    def __init__(self, providers: Sequence[OidcProvider]) -> None:
        self._providers = {provider.issuer: provider for provider in providers}
        self._key_sets: dict[str, jwt.PyJWKClient] = {}

    def identify(self, token: str) -> Caller:
        try:
            provider = self._provider_of(token)
            claims = jwt.decode(
                token,
                self._signing_key(provider, token).key,
                algorithms=_ALGORITHMS,
                audience=provider.audience,
                issuer=provider.issuer,
                leeway=_CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "sub"]},
            )
        except (jwt.PyJWTError, TypeError) as error:
            raise UnauthenticatedError(
                f"The token was refused: {str(error).rstrip('.')}. Get a new one from your provider."
            ) from None
        for grant in provider.grants:
            if _applies(grant, claims):
                actor = f"oidc:{provider.issuer}#{claims['sub']}"
                return Caller(project=grant.project, role=grant.role, actor=actor)
        raise ForbiddenError(
            f"The token of '{claims['sub']}' is valid, but its claims match no grant in "
            "SEAMLINE_OIDC_PROVIDERS. Ask the operator for one."
        )

    def _provider_of(self, token: str) -> OidcProvider:
        """The unverified issuer only picks among the operator's providers. Nothing in a token is fetched."""
        if token.count(".") != 2:
            raise UnauthenticatedError("That is neither a key nor a token. Check that all of it was copied.")
        issuer = jwt.decode(token, options={"verify_signature": False}).get("iss")
        if not isinstance(issuer, str) or issuer not in self._providers:
            raise UnauthenticatedError("The token's issuer is not in SEAMLINE_OIDC_PROVIDERS.")
        return self._providers[issuer]

    def _signing_key(self, provider: OidcProvider, token: str) -> jwt.PyJWK:
        try:
            if provider.issuer not in self._key_sets:
                self._key_sets[provider.issuer] = jwt.PyJWKClient(
                    provider.jwks_url or _discover(provider.issuer),
                    timeout=_TIMEOUT_SECONDS,
                    cooldown_duration=_REFETCH_SECONDS,
                )
            return self._key_sets[provider.issuer].get_signing_key_from_jwt(token)
        except (httpx.HTTPError, jwt.PyJWKClientConnectionError, OSError, ValueError, KeyError) as error:
            logger.warning("The keys of %s could not be fetched: %r", provider.issuer, error)
            raise UnavailableError(
                f"The signing keys of {provider.issuer} could not be fetched. Try again shortly."
            ) from None


def _discover(issuer: str) -> str:
    answer = httpx.get(f"{issuer.rstrip('/')}/.well-known/openid-configuration", timeout=_TIMEOUT_SECONDS)
    return check_provider_url(answer.raise_for_status().json()["jwks_uri"])


def _applies(grant: Grant, claims: Mapping[str, Any]) -> bool:
    return all(_matches(pattern, claims.get(name)) for name, pattern in grant.claims.items())


def _matches(pattern: str, claim: Any) -> bool:
    expression = ".*".join(re.escape(piece) for piece in pattern.split("*"))
    values = claim if isinstance(claim, list) else [claim]
    return any(isinstance(text, str) and re.fullmatch(expression, text) for text in map(claim_text, values))
