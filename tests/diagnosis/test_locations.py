"""A finding gives the user's own line, however the script is laid out."""

import linecache
import runpy
import sys

import pytest
import torch

import skipscope
from tests.diagnosis.digits import IMAGES, LABELS

START = """
import functools, torch, skipscope
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
"""
ENDS = {
    "diagnose": """
found = skipscope.diagnose(model, loader, loss=criterion, optimizer=optimizer, predict=False)
""",
    "watch": """
with skipscope.watch() as found:
    for x, y in [batch for _ in range(2) for batch in loader]:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
""",
}
USUAL = {
    "model": "model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))",
    "loader": "loader = DataLoader(TensorDataset(IMAGES, LABELS), 64, drop_last=True)",
    "criterion": "criterion = nn.CrossEntropyLoss()",
    "optimizer": "optimizer = torch.optim.Adam(model.parameters(), 3e-3)",
}
CASES = {
    "an item of a list": (
        "norm_eps",
        "model",
        """
model = nn.Sequential(
    nn.Linear(64, 32),
    nn.LayerNorm(32),
    nn.Linear(32, 32),
    nn.LayerNorm(32, 32),  # here
    nn.Linear(32, 32),
    nn.LayerNorm(32),
    nn.Linear(32, 10),
)""",
    ),
    "a layer that a function builds in a loop": (
        "norm_eps",
        "model",
        """
def block(width):
    return nn.Sequential(
        nn.Linear(width, width),
        nn.BatchNorm1d(width, width),  # here
    )

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.BatchNorm1d(64)
        self.blocks = nn.ModuleList(block(64) for _ in range(2))
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(functools.reduce(lambda x, each: each(x), self.blocks, self.first(x)))

model = Net()""",
    ),
    "a list that is filled first": (
        "norm_eps",
        "model",
        """
layers = []
for _ in range(2):
    layers.append(nn.Linear(32, 32))
    layers.append(nn.LayerNorm(32, 32))  # here
model = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), *layers, nn.LayerNorm(32), nn.Linear(32, 10))""",
    ),
    "an operator": (
        "stuck",
        "model",
        """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.body(x).relu()
        x = x.detach()  # here
        return self.head(x)

model = Net()""",
    ),
    "a block that is called in a loop": (
        "collapse",
        "model",
        """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(20))
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)  # here
        return self.head(x)

model = Net()""",
    ),
    "the initialiser that zeroes": (
        "stuck",
        "model",
        USUAL["model"]
        + """
torch.empty(4).fill_(0)
nn.init.zeros_(model[0].bias)
nn.init.constant_(model[2].weight, 0.1)
nn.init.constant_(model[0].weight, 0)  # here""",
    ),
    "a library's block": (
        "batch_mixing",
        "model",
        """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0)  # here
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.view(-1, 8, 8))).mean(1))

model = Net()""",
    ),
    "a loss function": (
        "loss_mismatch",
        "criterion",
        """
def criterion(logits, labels):
    logits = logits.softmax(1)  # here
    return F.cross_entropy(logits, labels)""",
    ),
    "a loss module": (
        "loss_mismatch",
        "criterion",
        "criterion = nn.NLLLoss()  # here, or where it is called",
    ),
    "the optimiser that is used": (
        "lr_too_high",
        "optimizer",
        """
other = torch.optim.SGD(model.parameters(), 0.1)
optimizer = torch.optim.SGD(model.parameters(), 300)  # here
third = torch.optim.SGD(model.parameters(), 0.1)""",
    ),
    "an optimiser from another file": (
        "lr_too_high",
        "optimizer",
        "import recipes\noptimizer = recipes.optimizer_for(model)",
    ),
    "the loader that is used": (
        "input_scale",
        "loader",
        """
test = DataLoader(TensorDataset(IMAGES, LABELS), 64)
loader = DataLoader(TensorDataset(IMAGES * 1000, LABELS), 64, drop_last=True)  # here""",
    ),
}
RECIPES = """import torch

def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 300)  # here
"""


def run(folder, text):
    (folder / "train.py").write_text(text)
    torch.manual_seed(0)
    return runpy.run_path(str(folder / "train.py"), {"IMAGES": IMAGES, "LABELS": LABELS}, "__main__")["found"]


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("name", CASES)
def test_the_line_is_the_one_to_change(name, end, tmp_path, monkeypatch):
    code, part, text = CASES[name]
    (tmp_path / "recipes.py").write_text(RECIPES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "recipes", None)
    del sys.modules["recipes"]
    found = run(tmp_path, "\n".join([START, *(USUAL | {part: text}).values(), ENDS[end]]))
    location = next(each.location for each in found.findings if each.code == code)
    is_call = "where it is called" in text and "criterion(" in location.text
    assert "# here" in location.text or is_call
    lines = (tmp_path / location.file).read_text().splitlines()
    assert lines[location.line - 1].strip() == location.text


def test_a_missing_call_is_placed_at_the_step(tmp_path):
    script = "\n".join([START, *USUAL.values(), ENDS["watch"].replace("optimizer.zero_grad()", "pass")])
    (finding,) = run(tmp_path, script).findings
    assert (finding.code, finding.location.text) == ("stale_gradients", "optimizer.step()")


def test_a_watch_quotes_the_branch_that_built_the_optimiser_though_the_file_has_changed(tmp_path):
    script = """
class Own(torch.optim.SGD):
    def __init__(self, weights, lr):
        super().__init__(weights, lr)

with skipscope.watch() as found:
    if loader:
        optimizer = Own(model.parameters(), 300)  # here
    else:
        optimizer = Own(model.parameters(), 0.1)
    open(__file__, "w").close()
    __import__("linecache").checkcache()
"""
    loop = ENDS["watch"].partition("found:")[2]
    found = run(tmp_path, "\n".join([START, *USUAL.values(), script, loop]))
    assert "# here" in found.findings[0].location.text


def test_a_notebooks_earlier_cell_is_searched(monkeypatch):
    names = {"IMAGES": IMAGES, "LABELS": LABELS, "__name__": "__main__"}
    parts = USUAL | {"optimizer": CASES["the optimiser that is used"][2]}
    for index, cell in enumerate([START, *parts.values(), ENDS["diagnose"]]):
        monkeypatch.setitem(
            linecache.cache, name := f"<cell {index}>", (len(cell), None, cell.splitlines(True), name)
        )
        exec(compile(cell, name, "exec"), names)
    assert "# here" in names["found"].findings[0].location.text


def test_source_that_cannot_be_searched_costs_no_finding(tmp_path, monkeypatch):
    monkeypatch.setattr("skipscope.diagnosis.locator.search", lambda *_: 1 / 0)
    parts = USUAL | {"optimizer": CASES["the optimiser that is used"][2]}
    finding = run(tmp_path, "\n".join([START, *parts.values(), ENDS["diagnose"]])).findings[0]
    assert finding.code == "lr_too_high" and "skipscope.diagnose(" in finding.location.text


def test_code_without_a_file_has_no_line_of_its_own():
    names = {"IMAGES": IMAGES, "LABELS": LABELS}
    exec("\n".join([START, *(USUAL | {"model": CASES["an operator"][2]}).values(), ENDS["diagnose"]]), names)
    assert names["found"].findings[0].location.file == __file__


def test_the_line_and_the_fixes_are_stored(tmp_path):
    script = [
        START,
        *(USUAL | {"optimizer": CASES["the optimiser that is used"][2]}).values(),
        ENDS["diagnose"],
    ]
    found = run(tmp_path, "\n".join(script))
    fix = found.findings[0].fixes[0]
    assert fix.kind == "lr" and fix.value < 300 and fix.loss_after < fix.loss_before
    assert fix.group_lrs in [each.lr for each in found.remedy_trials]
    assert (found.findings[0].fixes[-1].kind, found.findings[0].fixes[-1].loss_after) == ("warmup", None)
    found.save(tmp_path / "report.json")
    assert skipscope.load_report(tmp_path / "report.json").findings == found.findings
