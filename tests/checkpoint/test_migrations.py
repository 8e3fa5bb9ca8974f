from gptcli.checkpoint.migrations import upgrade_trainer_state


def test_only_a_trainer_state_of_version_1_is_renamed_and_loses_its_optimizer_before_the_first_step():
    state = {"optimizer.mlp.expand": 1, "teacher": 2}
    assert upgrade_trainer_state(state, 1, step=3) == {"optimizer.mlp.adapters.0.b": 1, "teacher": 2}
    assert upgrade_trainer_state(state, 1, step=0) == {"teacher": 2}
    assert upgrade_trainer_state(state, 2, step=3) == state
