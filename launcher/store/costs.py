"""Prices, and what tasks have cost at them. The currency is the site's own."""

from collections.abc import Iterable, Mapping

from ..base.errors import BadValue, Key
from ..base.typed import structure
from ..hardware.catalog import find_cards, fold, same_card
from ..hardware.target import Target
from ..spec.schema import Resources
from .records import TaskStatus

CPU = "cpu"


def read_prices(given: object, key: Key) -> dict[str, float]:
    prices = {name.lower(): price for name, price in structure(dict[str, float], given, key).items()}
    for name, price in prices.items():
        if price < 0:
            raise BadValue((*key, name), f"{price:g} is below zero. Give the price of one card for an hour.")
    return prices


def card_price(prices: Mapping[str, float], name: str) -> float | None:
    """A price under the card's own id, such as a100-80gb, beats one under an alias that it shares, such as a100."""
    own = {fold(name), *(fold(card.id) for card in find_cards(name)[:1])}
    matching = [known for known in prices if known != CPU and same_card(known, name)]
    return next((prices[known] for known in sorted(matching, key=lambda known: fold(known) not in own)), None)


def hourly_price(prices: Mapping[str, float], resources: Resources, target: Target) -> float | None:
    """What a task costs for an hour, or None if its card has no price.

    CPUs with no price are free. Under the CPU fallback, a task costs what the card that it asked for would.
    """
    if not prices:
        return None
    # The backend may have given a better card than the one that it bills for.
    name = resources.gpu.card if card_price(prices, resources.gpu.card) is not None else None
    name = name or next((card.name for card in target.cards), None)
    card = card_price(prices, name) if name else None if target.on_gpu else 0
    if card is None:
        return None
    return resources.nodes * (
        resources.gpu.count * resources.gpu.share * card + (resources.cpus or 1) * prices.get(CPU, 0)
    )


def total_cost(statuses: Iterable[TaskStatus]) -> float | None:
    costs = [status.cost for status in statuses if status.cost is not None]
    return sum(costs) if costs else None


def is_spent(budget: float | None, statuses: Iterable[TaskStatus]) -> bool:
    return budget is not None and (total_cost(statuses) or 0) >= budget


def money(cost: float | None) -> str:
    return "" if cost is None else f"{cost:.2f}" if cost >= 0.1 or not cost else f"{cost:.2g}"
