"""The project's webhook, which hears of each move of an alias. Workers deliver its messages."""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa

from seamline.errors import NotFoundError
from seamline.schema.job import Delivery, Webhook
from seamline.schema.release import AliasMove, ProjectWebhook
from seamline.store import Store
from seamline.store.tables import move_deliveries, project_webhooks
from seamline.store.webhooks import check_webhook, message

_TYPES = {"move": "alias.moved", "rollback": "alias.rolled_back", "delete": "alias.deleted"}


@dataclass(frozen=True)
class ProjectWebhooks:
    _store: Store

    def set(self, project: str, webhook: Webhook) -> ProjectWebhook:
        check_webhook(webhook, self._store.settings)
        database, given = self._store.database, webhook.model_dump()
        insert = database.insert(project_webhooks).values(project=project, **given)
        with database.write() as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["project"], set_=given))
        return ProjectWebhook(url=webhook.url)

    def get(self, project: str) -> ProjectWebhook:
        c = project_webhooks.c
        with self._store.database.read() as connection:
            url = connection.scalar(sa.select(c.url).where(c.project == project))
        if url is None:
            raise NotFoundError("The project has no webhook.")
        return ProjectWebhook(url=url)

    def delete(self, project: str) -> None:
        """Messages about earlier moves are still delivered."""
        with self._store.database.write() as connection:
            connection.execute(project_webhooks.delete().where(project_webhooks.c.project == project))


def announce(connection: sa.Connection, project: str, move_id: str, move: AliasMove) -> Delivery | None:
    """Queue the message about a move, if the project has a webhook."""
    row = connection.execute(sa.select(project_webhooks).where(project_webhooks.c.project == project)).first()
    if row is None:
        return None
    data = {"project": project, **move.model_dump(mode="json", exclude={"webhook"})}
    body = message(_TYPES[move.action], data["moved_at"], data)
    delivery = Delivery(url=row.url, state="pending", attempts=0)
    connection.execute(
        move_deliveries.insert().values(move_id=move_id, body=body, secret=row.secret, **dict(delivery))
    )
    return delivery
