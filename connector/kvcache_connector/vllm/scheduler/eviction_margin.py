"""Decides how long before its eviction from vLLM's own cache a prompt must be written back.

The margin is a number of pages at the front of vLLM's free queue. It must cover all that vLLM may
allocate while write-backs are under way, so it follows the largest recent burst of admissions.
"""

_BURST_FACTOR = 1.15
_SHARE_MIN = 1 / 32
# The peak is halved whenever vLLM has allocated this many times its whole cache.
_HALF_LIFE_IN_CACHES = 4
_SCANS_PER_MARGIN = 8


class EvictionMargin:
    def __init__(self, pool_pages: int) -> None:
        self._pool_pages = pool_pages
        self._burst = self._peak = self._taken_since_scan = 0.0
        self.pages = int(_SHARE_MIN * pool_pages)

    def note_admission(self, new_pages: int) -> None:
        """A request will need this many pages beyond those of its hit in vLLM's own cache."""
        self._burst += new_pages
        half_lives = new_pages / (_HALF_LIFE_IN_CACHES * self._pool_pages)
        self._peak = max(self._burst, self._peak * 0.5**half_lives)
        self.pages = int(_BURST_FACTOR * self._peak + _SHARE_MIN * self._pool_pages)

    def end_burst(self) -> None:
        """Call it whenever the pool has all that lies within the margin."""
        self._burst = 0

    def note_taken(self, pages: float) -> None:
        """Up to this many pages have left the free queue."""
        self._taken_since_scan += pages

    def take_scan(self) -> bool:
        """Whether the queue has moved far enough for another look at its front."""
        if is_due := self._taken_since_scan * _SCANS_PER_MARGIN >= self.pages:
            self._taken_since_scan = 0
        return is_due
