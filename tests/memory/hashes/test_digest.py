"""Digests do not depend on the process."""

from support.scripts import run_script
from torch import nn

from freezable import fingerprint


class WithSets(nn.Module):
    def get_extra_state(self):
        return {"names": {"a", "b", "c", "d"}, "deep": [slice(frozenset("xyz"))]}


def test_a_fingerprint_of_sets_is_the_same_in_every_process():
    script = """
        class WithSets(torch.nn.Module):
            def get_extra_state(self):
                return {"names": {"a", "b", "c", "d"}, "deep": [slice(frozenset("xyz"))]}
        print(freezable.fingerprint(WithSets()))
    """
    assert run_script(script).strip() == str(fingerprint(WithSets()))
