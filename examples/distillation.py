"""Distil a frozen teacher into a student. No call on their parent wakes the teacher."""

import torch
from torch import nn
from torch.nn.functional import kl_div

import freezable


class Distillation(freezable.FreezableModule):
    def __init__(self, teacher, student):
        super().__init__()
        self.teacher = freezable.freeze(teacher)  # the teacher's own freeze
        self.student = student

    def forward(self, x):
        targets = self.teacher(x).softmax(1)
        return kl_div(self.student(x).log_softmax(1), targets, reduction="batchmean")


torch.manual_seed(0)
teacher = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))
model = Distillation(teacher, student=nn.Linear(8, 4))
before = freezable.fingerprint(teacher)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(3):
    model.train()
    for x in torch.randn(30, 32, 8):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    with model.as_frozen():
        print(f"epoch {epoch}: validation loss {model(torch.randn(256, 8)):.5f}")
print("teacher unchanged:", freezable.fingerprint(teacher) == before)
