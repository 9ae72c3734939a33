import pytest
import torch

from llmenv.training.learning.optimizers import FactorisedAdam, Muon, learning_rate


@pytest.mark.parametrize(
    ("schedule", "step", "progress", "expected"),
    [
        ("constant", 0, 0.9, 0.2),
        ("constant", 9, 0.9, 2.0),
        ("linear", 4, 0.25, 0.75),
        ("linear", 50, 1.0, 0.04),
        ("cosine", 50, 1 / 3, 1.5),
        ("cosine", 50, 0.5, 1.0),
    ],
)
def test_schedules_rise_over_ten_steps_and_fall_to_a_fiftieth(schedule, step, progress, expected):
    assert learning_rate(2.0, schedule, step, progress) == pytest.approx(expected)


def quintic(values):
    """What five Newton-Schulz steps make of the singular values of a matrix."""
    x = torch.tensor(values) / torch.tensor(values).norm()
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x**3 + 2.0315 * x**5
    return x


@pytest.mark.parametrize("shape", [(2, 4), (4, 2)])
def test_muon_takes_hand_worked_steps_on_a_diagonal(shape):
    weight = torch.nn.Parameter(torch.eye(*shape))
    optimizer = Muon([weight], weight_decay=0.5)
    optimizer.param_groups[0]["lr"] = 0.1
    expected = torch.ones(2)
    # With Nesterov momentum of 0.9, the directions are 0.19 g₁, and then 0.081 g₁ + 0.19 g₂.
    for gradient, direction in (([3.0, 4.0], [0.57, 0.76]), ([1.0, -5.0], [0.433, -0.626])):
        weight.grad = torch.zeros(shape).diagonal_scatter(torch.tensor(gradient))
        optimizer.step()
        expected = 0.95 * expected - 0.1 * 0.2 * 4**0.5 * quintic(direction)
        torch.testing.assert_close(weight.data, torch.zeros(shape).diagonal_scatter(expected))


def test_a_factorised_embedding_moves_as_adam_moves_its_parts():
    torch.manual_seed(0)
    features, table, target = (torch.rand(6, 3) < 0.5).float(), torch.nn.Parameter(torch.randn(6, 4)), torch.randn(6, 4)
    own, shared = table.detach().clone().requires_grad_(), torch.zeros(3, 4, requires_grad=True)
    ours, plain = FactorisedAdam(table, features), torch.optim.Adam([own, shared], lr=0.05, betas=(0.9, 0.99))
    ours.param_groups[0]["lr"] = 0.1
    for _ in range(4):
        for optimizer, weight in ((ours, table), (plain, own + features @ shared)):
            optimizer.zero_grad()
            (weight - target).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(table, own + features @ shared)
