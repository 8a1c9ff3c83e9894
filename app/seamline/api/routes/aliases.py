"""The aliases of releases, and the webhook that hears of their moves."""

from __future__ import annotations

from fastapi import Response

from seamline.api.conditions import TheCondition, etag
from seamline.api.routing import Cursor, IdempotencyKey, Limit, make_router, needs
from seamline.api.service import Call, TheCall
from seamline.releases.aliases import Aliases, Outcome, audit_entry
from seamline.releases.webhook import ProjectWebhooks
from seamline.schema.job import Page, Webhook
from seamline.schema.release import AliasMove, AliasName, AliasRequest, Name, ProjectWebhook

router = make_router("/v1/releases/{name}/aliases", "releases")
webhook = make_router("/v1/webhook", "releases")


@router.get("", openapi_extra=needs("read"))
def list_aliases(call: TheCall, name: Name) -> tuple[AliasMove, ...]:
    """The latest move of each alias."""
    return Aliases(call.store).list(call.project, name)


@router.get("/{alias}", openapi_extra=needs("read"))
def get_alias(call: TheCall, response: Response, name: Name, alias: AliasName) -> AliasMove:
    """Its latest move. The ETag is its version."""
    move = Aliases(call.store).get(call.project, name, alias)
    response.headers.update(etag(move.version))
    return move


@router.put("/{alias}", openapi_extra=needs("submit"))
def move_alias(
    call: TheCall,
    response: Response,
    name: Name,
    alias: AliasName,
    to: AliasRequest,
    condition: TheCondition,
    idempotency_key: IdempotencyKey = None,
) -> AliasMove:
    """Point the alias to a version. 412 if If-Match or If-None-Match does not hold."""
    outcome = Aliases(call.store).move(call.origin(idempotency_key), name, alias, to.version, condition)
    return _answer(call, response, outcome)


@router.post("/{alias}/rollback", openapi_extra=needs("submit"))
def roll_back_alias(
    call: TheCall,
    response: Response,
    name: Name,
    alias: AliasName,
    condition: TheCondition,
    idempotency_key: IdempotencyKey = None,
) -> AliasMove:
    """Undo the latest move that is not undone yet."""
    outcome = Aliases(call.store).roll_back(call.origin(idempotency_key), name, alias, condition)
    return _answer(call, response, outcome)


@router.delete("/{alias}", status_code=204, openapi_extra=needs("admin"))
def delete_alias(
    call: TheCall,
    response: Response,
    name: Name,
    alias: AliasName,
    condition: TheCondition,
    idempotency_key: IdempotencyKey = None,
) -> None:
    """Its history stays, and a rollback brings it back."""
    # On a full disk too, since an alias must go before its version can.
    call.store.adjust_reserve()
    _answer(call, response, Aliases(call.store).delete(call.origin(idempotency_key), name, alias, condition))


@router.get("/{alias}/history", openapi_extra=needs("read"))
def list_alias_moves(
    call: TheCall, name: Name, alias: AliasName, limit: Limit = 50, cursor: Cursor = None
) -> Page[AliasMove]:
    """Newest first."""
    return Aliases(call.store).history(call.project, name, alias, limit=limit, cursor=cursor)


@webhook.put("", openapi_extra=needs("admin"))
def set_project_webhook(call: TheCall, given: Webhook) -> ProjectWebhook:
    """Have each later move of an alias posted to this URL."""
    stored = ProjectWebhooks(call.store).set(call.project, given)
    call.audit("webhook.set", call.project)
    return stored


@webhook.get("", openapi_extra=needs("admin"))
def get_project_webhook(call: TheCall) -> ProjectWebhook:
    """Without its secret."""
    return ProjectWebhooks(call.store).get(call.project)


@webhook.delete("", status_code=204, openapi_extra=needs("admin"))
def delete_project_webhook(call: TheCall) -> None:
    """Messages about earlier moves are still delivered."""
    ProjectWebhooks(call.store).delete(call.project)
    call.audit("webhook.delete", call.project)


def _answer(call: Call, response: Response, outcome: Outcome) -> AliasMove:
    if outcome.is_new:
        call.log(**audit_entry(outcome.move))
    if outcome.is_replay:
        response.headers["Idempotent-Replayed"] = "true"
    if outcome.move.version is not None:
        response.headers.update(etag(outcome.move.version))
    return outcome.move
