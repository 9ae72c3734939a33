import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import Compose, DTypeCastTransform, RewardScaling, RewardSum, StepCounter, Tokenizer, VecNormV2
from torchrl.envs.utils import check_env_specs

from llmenv import InputError
from llmenv.transforms import Conditional
from tests.support.envs import Sloppy, Table, make, rollout
from tests.support.games import Nim
from tests.support.models import tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Support of VecNormV2 for containers with non-empty batch-size")


class CountedNim(Nim):
    def material(self, state):
        return state.left.float()


def nim(transform, **options):
    return make(CountedNim(), **{"num_envs": 4, "color": "random", "legal": 0.25} | options).append_transform(transform)


def run(env, steps, reset):
    """Steps stacked as [B, T], with finished rows reset by TorchRL or by the env's own `restart`."""
    if reset == "torchrl":
        return rollout(env, steps)
    td, policy, taken = env.reset(), Sloppy(env), []
    for _ in range(steps):
        taken.append(env.step(policy(td)))
        td = env.restart(taken[-1]["next"].exclude("reward", "score"))
    return torch.stack(taken, 1)


def running_sum(values, done):
    """Sums over time [B, T, 1] that start again after each `done`."""
    sums, total = [], torch.zeros_like(values[:, 0])
    for value, ended in zip(values.unbind(1), done.unbind(1), strict=True):
        sums.append(total + value)
        total = sums[-1] * ~ended
    return torch.stack(sums, 1)


def words():
    tokens = type(tokenizer())(tokenizer_object=tokenizer().backend_tokenizer, pad_token="</s>")
    return Tokenizer(["san"], ["ids"], tokenizer=tokens, max_length=64)


resets = pytest.mark.parametrize("reset", ["torchrl", "restart"])


@resets
def test_step_counter_counts_moves(reset):
    steps = run(nim(Conditional(StepCounter())), 80, reset)["next"]
    assert torch.equal(steps["step_count"], running_sum(steps["moved"].long(), steps["done"]))
    assert steps["done"].any() and not steps["moved"].any(0).all()


def test_step_counter_truncates_after_moves_and_not_tokens():
    steps = rollout(nim(Conditional(StepCounter(max_steps=2)), positions=["99/0"]), 60)["next"]
    assert torch.equal(steps["truncated"], running_sum(steps["moved"].long(), steps["done"]) == 2)
    assert steps["truncated"].any()


@resets
def test_reward_sum_adds_up_the_score_of_moves(reset):
    steps = run(nim(Conditional(RewardSum(["score"], ["total"]))), 80, reset)["next"]
    assert torch.equal(steps["total"], running_sum(steps["score"] * steps["moved"], steps["done"]))
    assert steps["illegal"].any() and steps["done"].any()


@resets
@pytest.mark.parametrize("gather", [False, True])
def test_tokenizer_keeps_the_strings_and_ids_of_skipped_rows(gather, reset):
    env = make(num_envs=3, history=True, max_moves=2, color="black")
    steps = run(env.append_transform(Conditional(words(), gather=gather)), 30, reset)
    for td in (steps, steps["next"]):
        texts = [tokenizer().batch_decode(row, skip_special_tokens=True) for row in td["ids"]]
        assert texts == [list(row) for row in td["san"]]
        assert td["attention_mask"].sum(-1).tolist() == [list(map(len, row)) for row in texts]
    assert steps["next", "done"].any(0).any() and not steps["next", "done"].all(0).any()


@resets
@pytest.mark.parametrize("compact", [True, False])
def test_a_pooled_vec_norm_learns_from_the_rows_that_moved(compact, reset):
    norm = VecNormV2(["material"], ["scaled"], decay=1.0, reduce_batch_dims=True)
    steps = run(nim(Conditional(norm), compact=compact), 60, reset)
    seen = torch.cat([steps["material"][:, 0, 0], steps["next", "material"][steps["next", "moved"]]])
    assert norm._count["material"] == len(seen)
    torch.testing.assert_close(norm._loc["material"], seen.mean()[None])
    skipped = ~steps["next", "moved"]
    assert torch.equal(steps["next", "scaled"][skipped], steps["scaled"][skipped])


@resets
@pytest.mark.parametrize("decay", [1.0, 0.9])
def test_a_vec_norm_for_each_row_sees_that_rows_moves_and_resets_alone(decay, reset):
    steps = run(nim(Conditional(VecNormV2(["material"], ["scaled"], decay=decay))), 60, reset)
    assert steps["next", "done"].any()
    for row in steps:
        alone, fresh = VecNormV2(["material"], ["scaled"], decay=decay), True
        for step in row:
            for td in [step] * fresh + [step["next"]] * step["next", "moved"].item():
                expected = alone._step(None, TensorDict(material=td["material"]))["scaled"]
                torch.testing.assert_close(td["scaled"], expected, atol=1e-3, rtol=1e-3)
            fresh = step["next", "done"].item()


def test_entries_that_a_transform_modifies_pass_through_on_skipped_rows():
    steps = rollout(nim(Conditional(RewardScaling(loc=100.0, scale=1.0))), 40)["next"]
    assert torch.equal(steps["reward"], steps["score"] - steps["illegal"].float() + 100 * steps["moved"])


@pytest.mark.parametrize("when", ["illegal", lambda td: td["illegal"]], ids=["key", "function"])
def test_the_condition_is_a_key_or_a_function(when):
    steps = rollout(nim(Conditional(StepCounter(), when)), 60)["next"]
    assert torch.equal(steps["step_count"], running_sum(steps["illegal"].long(), steps["done"]))


def stock_stack():
    pooled = VecNormV2(["reward"], ["scaled_reward"], reduce_batch_dims=True)
    stock = [StepCounter(), RewardSum(["score"], ["total"]), words(), VecNormV2(["material"], ["scaled"]), pooled]
    return make(num_envs=2, history=True, color="black").append_transform(Compose(*map(Conditional, stock)))


def test_the_output_has_one_format_whether_no_row_some_or_all_rows_moved():
    table = Table(stock_stack())
    first, eos, six = table.td, table.vocabulary.eos, table.vocabulary.ids["6"][0]
    none = table.type(" a")
    for name in ("step_count", "total", "ids", "scaled"):
        assert torch.equal(none[name], first[name])
    table.step(six)
    some = table.step([eos, six])
    table.say("")
    every = table.say(" h6")
    assert [td["moved"].sum() for td in (none, some, every)] == [0, 1, 2]
    layouts = [
        {key: (td.get(key).shape, type(td[key]), td.get(key).dtype) for key in td.sorted_keys}
        for td in (none, some, every)
    ]
    assert layouts[0] == layouts[1] == layouts[2]


def test_the_specs_hold_with_stock_transforms():
    check_env_specs(stock_stack())


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="changes the action"):
        Conditional(DTypeCastTransform(torch.int32, torch.int64, in_keys=[], in_keys_inv=["action"]))
    with pytest.raises(InputError, match="reduce_batch_dims=True"):
        Conditional(VecNormV2(["ply"]), gather=True)
    for when in ("missing", "ply"):
        with pytest.raises(InputError, match=f"when='{when}' must give one boolean for each row"):
            rollout(nim(Conditional(StepCounter(), when)), 1)
