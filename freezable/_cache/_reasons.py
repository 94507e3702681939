"""Why a call is not cached. The first sentence of each message is the cause, the rest a remedy."""


class Bypass(Exception):
    """The call is computed as if there were no cache, for an ordinary reason such as training."""


class Obstacle(Bypass):
    """The user is warned, and the next call tries again."""


class Uncacheable(Obstacle):
    """The user is warned, and no later call with such arguments tries again."""
