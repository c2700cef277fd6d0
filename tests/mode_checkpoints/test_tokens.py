"""`align="tokens"`: cached decoding against one full forward pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mode_checkpoints.helpers import compare, error, found, noise, run_of, summary


def full_pass(tokens, batch=2):
    """It has as many heads and features as tokens, so that no axis can be told by its length."""
    return {
        "block": noise(batch, tokens, tokens),
        "weights": noise(batch, tokens, tokens, tokens, seed=1),
        "(output)": noise(batch, tokens, 11, seed=2),
    }


def decoded(full, counts):
    steps, start = [], 0
    for end in np.cumsum(counts):
        steps.append(
            {
                "block": full["block"][:, start:end].copy(),
                "weights": full["weights"][:, :, start:end, :end].copy(),
                "(output)": full["(output)"][:, end - 1 : end].copy(),
            }
        )
        start = end
    return steps


def aligned(full, steps, swap=False):
    sides = run_of(full), run_of(*steps, input_sha256="c" * 64)
    return compare(*(sides[::-1] if swap else sides), align="tokens")


@settings(max_examples=40)
@given(st.data(), st.lists(st.integers(1, 4), min_size=2, max_size=4), st.booleans())
def test_a_finding_names_the_token_and_the_layer(data, counts, swap):
    full = full_pass(sum(counts))
    assert aligned(full, decoded(full, counts), swap)["status"] == "match"

    token = data.draw(st.integers(0, sum(counts) - 1))
    layer = data.draw(st.sampled_from(["block", "weights"]))
    changed = {name: values.copy() for name, values in full.items()}
    changed[layer][1, ..., token, 0] += 1
    (finding,) = aligned(full, decoded(changed, counts), swap)["findings"]
    location = finding["location"]
    assert (location["layer"], location["token"]) == (layer, token)
    assert location["step"] == np.searchsorted(np.cumsum(counts), token, "right")


def test_the_summary_names_the_token_and_the_location_points_into_the_file():
    full = full_pass(5)
    steps = decoded(full, [3, 1, 1])
    steps[2]["weights"] *= 2
    assert "first at step 2, token 4, layer weights" in summary(run_of(full), run_of(*steps), align="tokens")
    location = aligned(full, steps)["first_difference"]["location"]
    assert (location["checkpoint_index"], location["checkpoint_id"]) == (1, "e/0/weights")


@pytest.mark.parametrize("unpaired", ["stop", "allow"])
@pytest.mark.parametrize("swap", [False, True])
def test_no_token_goes_uncompared(swap, unpaired):
    full = full_pass(5)
    steps = decoded(full, [3, 1, 1])
    holed = [steps[0], {"(output)": steps[1]["(output)"]}, steps[2]]
    for each in (steps[:2], [*steps, steps[2]], holed):
        sides = run_of(full), run_of(*each)
        assert compare(*(sides[::-1] if swap else sides), align="tokens", unpaired=unpaired)["exit_code"] == 1
    assert "leave it out of the full pass" in summary(run_of(full), run_of(*steps[:2]), align="tokens")


def test_a_layer_that_runs_once_is_compared_whole():
    full = {"encoder": noise(2, 7, 3)} | full_pass(3)
    steps = decoded(full, [1, 1, 1])
    steps[0] = {"encoder": full["encoder"] + 1} | steps[0]
    assert found(aligned(full, steps)) == [("numeric_mismatch", "encoder")]


def test_padding_is_left_out_of_the_step_that_holds_it():
    full = full_pass(4)
    expected, steps = run_of(full), decoded(full, [3, 1])
    expected["masks"] = [[[1, 1, 1, 1], [0, 1, 1, 1]]]
    expected["checkpoints"][0]["padding"] = {"mask": 0, "token_axis": 1}
    steps[0]["block"][1, 0] += 1
    assert compare(expected, run_of(*steps), align="tokens")["status"] == "match"
    steps[1]["block"][1, 0] += 1
    assert compare(expected, run_of(*steps), align="tokens")["first_difference"]["location"]["token"] == 3


def test_it_needs_one_pass_and_several_steps_and_is_suggested_for_them():
    full = full_pass(3)
    assert error(aligned(full, [full]))[0] == "invalid_rules"
    assert '"align": "tokens"' in summary(run_of(full), run_of(*decoded(full, [2, 1]), input_sha256="c" * 64))
