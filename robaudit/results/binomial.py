"""Rates, and their exact (Clopper-Pearson) bounds."""

from msgspec import Struct


def lower_bound(count: int, total: int, confidence: float) -> float:
    """The true rate is at least this, with the given one-sided confidence."""
    from scipy.special import betaincinv

    return float(betaincinv(count, total - count + 1, 1 - confidence)) if count else 0.0


def sign_test(lost: int, gained: int) -> float:
    """McNemar's exact two-sided p-value, from the pairs that changed."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(lost, gained), lost + gained, 0.5)))


class Rate(Struct):
    count: int
    total: int
    interval: tuple[float, float]  # two-sided, 95%

    @classmethod
    def of(cls, count: int, total: int) -> Rate:
        low, high = lower_bound(count, total, 0.975), 1 - lower_bound(total - count, total, 0.975)
        return cls(count, total, (low, high))

    @property
    def share(self) -> float | None:
        return self.count / self.total if self.total else None


def percent(count: int, total: int) -> str:
    """With a second decimal where one sample is worth less than the first."""
    return f"{count / total:.{1 if total <= 1000 else 2}%}" if total else "n/a"


def fraction(count: int, total: int) -> str:
    return f"{percent(count, total)} ({count:,} of {total:,})"
