"""A feature that is first used after a freeze still follows the later calls."""

from support.scripts import run_script


def test_features_that_are_first_used_after_a_freeze_follow_an_unfreeze():
    output = run_script("""
        from torch import nn

        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).bfloat16()
        freezable.freeze(model)
        freezable.unfreeze(model, "1")

        freezable.upcast_trainable(model)
        freezable.offload_frozen(model)
        freezable.unfreeze(model)
        print(type(model[0].weight).__name__, model[0].weight.dtype)
    """)
    assert output.split() == ["Parameter", "torch.float32"]
