"""The census of the libraries in the `test` extra, and the script that takes it."""

import textwrap

import pytest
from support import census, the_loop


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::transformers")
@pytest.mark.parametrize("package", ["torch", "torchvision", "timm", "transformers"])
def test_every_class_has_been_judged(package):
    the_loop.check_census(package)


LIBRARY = """
    class Dropping(nn.Module):
        def forward(self, x):
            if self.training and self.layerdrop > torch.rand([]):
                return x
            x = attend(x, dropout=self.dropout if self.training else 0.0)
            return F.dropout(x, training=self.training)

    class Rounding(nn.Module):
        def forward(self, x):
            return self.finish(F.dropout(x, training=self.training))

        def finish(self, x):
            return x if self.training else x.round()

    class Rewarding(nn.Module):
        def forward(self, x):
            return x, x.mean() if self.dropped.training else 0.0

    class Caching(nn.Module):
        def train(self, mode=True):
            self.cache = None

    def hook(module, args, output):
        return output * getattr(module, "training") + module.training
"""


def test_the_script_reports_what_is_more_than_dropout(tmp_path, monkeypatch, capsys):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/__init__.py").write_text("raise ImportError")
    (tmp_path / "library/layers.py").write_text(textwrap.dedent(LIBRARY))
    monkeypatch.syspath_prepend(tmp_path)
    assert census.main(["library"]) == 1
    lines = capsys.readouterr().out.splitlines()
    reported = [line.split()[1] for line in lines if line.endswith("has not been judged.")]
    assert reported == ["layers.Rounding", "layers.Rewarding", "layers.Caching", "layers.hook"]
    assert "return x if self.training else x.round()" in lines


def test_the_script_lists_the_verdicts(capsys):
    assert census.main(["--all", "torchvision"]) == 0
    assert "torchvision roi_heads.RoIHeads row: The flag chooses" in capsys.readouterr().out


def test_the_script_refuses_a_package_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        census.main(["no_such_library"])
    assert "no_such_library is not installed." in capsys.readouterr().err
