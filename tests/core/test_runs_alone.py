"""A program that only freezes and unfreezes runs no code of the features that it does not use."""

from support.scripts import run_script

FEATURES = (
    "_checkpoints/",
    "_inspection/",
    "_memory/",
    "_schedules/",
    "_training/entries/",
    "_training/flat/",
    "_training/optim/",
)


def test_a_plain_freeze_runs_no_function_of_another_feature():
    """This needs a new process, since a feature may go on listening once it has been used."""
    output = run_script("""
        import sys
        from pathlib import Path
        from torch import nn

        encoder = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        model = nn.Sequential(encoder, nn.Linear(4, 2))
        called = set()

        sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
        freezable.freeze(encoder)
        freezable.freeze(model)
        model.train()
        freezable.unfreeze(model)
        freezable.unfreeze(encoder)
        sys.setprofile(None)

        package = Path(freezable.__file__).parent
        for code in called:
            file = Path(code.co_filename)
            if file.is_relative_to(package):
                print(f"{file.relative_to(package).as_posix()}:{code.co_name}")
    """)
    functions = sorted(output.split())
    assert any(function.startswith("_core/") for function in functions)
    assert [function for function in functions if function.startswith(FEATURES)] == []


def test_features_that_are_imported_on_demand_pickle_by_their_public_names():
    output = run_script("""
        import pickle
        import pickletools
        import sys
        from torch import nn

        def imported():
            return [path for path in freezable._ON_DEMAND if f"freezable{path}" in sys.modules]

        assert imported() == []
        assert set(freezable.__all__) <= set(dir(freezable))
        assert not hasattr(freezable, "sumary")

        table = freezable.summary(nn.Linear(2, 2))  # the program never names `Summary`
        assert "._inspection.summary.survey" in imported()
        for _, argument, _ in pickletools.genops(pickle.dumps(table)):
            if str(argument).startswith("freezable"):
                print(argument)
    """)
    assert sorted(output.split()) == ["freezable", "freezable._pickles"]
