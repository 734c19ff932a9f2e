"""The Optuna study behind the default search, and the samplers that can drive it."""

import threading

import optuna
import pytest
from optuna import samplers, visualization
from optuna.trial import TrialState

import raytuner
from raytuner import InputError, Search
from tests.support import job_keys, make_job

SMALL = {"gpus_per_node": 4, "vpp_degree": 1, "sharding_stage": 1, "recompute_granularity": "full", "gpu_name": "A100"}


def make_search(sampler="physics", seed=0, **keys):
    algo = {"sampler": sampler, "seed": seed, "stop_when_converged": False}
    return Search(make_job(**SMALL | {"search_algo": algo} | keys))


def answer(c):
    if c.micro_batch_size >= 8:
        return "oom", None, None
    return "ok", 100 * c.micro_batch_size**0.5 / c.pp_degree / (1 + c.use_recompute), 1000.0 * c.micro_batch_size


def drain(search):
    asked = []
    while (candidate := search.ask()) is not None:
        asked.append(candidate)
        search.tell(candidate, *answer(candidate))
    return asked


def finished_trial(study, candidate, value):
    distributions = study.sampler.infer_relative_search_space(study, None)
    return optuna.trial.create_trial(params=candidate.as_dict(), distributions=distributions, value=value)


class Largest(samplers.BaseSampler):
    """Proposes the last choice of every axis, which is never a valid layout. It can be neither copied nor pickled."""

    def __init__(self):
        self.results, self.lock = [], threading.Lock()

    def infer_relative_search_space(self, study, trial):
        return {}

    def sample_relative(self, study, trial, search_space):
        return {}

    def sample_independent(self, study, trial, param_name, param_distribution):
        return param_distribution.choices[-1]

    def after_trial(self, study, trial, state, values):
        self.results.append(state)


def test_the_study_holds_every_trial_as_soon_as_it_is_told():
    search = make_search(task_limit=12, current_layout={"micro_batch_size": 8, "mp_degree": 4})
    study, asked = search.study, drain(search)
    assert [trial.params for trial in study.trials] == [candidate.as_dict() for candidate in asked]
    assert [trial.value for trial in study.trials] == [answer(candidate)[1] for candidate in asked]
    assert (study.trials[0].state, study.trials[0].user_attrs["status"]) == (TrialState.PRUNED, "oom")
    assert study.best_params == search.best.as_dict()


def test_a_pending_layout_is_a_running_trial_until_it_is_abandoned():
    search = make_search()
    candidate = search.ask()
    assert [(trial.state, trial.params) for trial in search.study.trials] == [(TrialState.RUNNING, candidate.as_dict())]
    before = search.estimate(candidate)
    search.abandon(candidate)
    assert search.study.trials[0].state == TrialState.FAIL and search.estimate(candidate) == before


def test_the_sampler_learns_from_the_trials_of_the_study_that_it_is_given():
    """The search itself is told nothing here. The two studies differ only in which layouts were fast."""
    search = make_search(use_recompute=False, custom_search_dim={"kernel": ["a", "b"]})
    tried = [c for c in search.candidates if c.micro_batch_size == c.sharding_degree == 1]

    def next_kernel(faster):
        study = optuna.create_study(sampler=search.study.sampler, direction="maximize")
        for c in tried:
            study.add_trial(
                finished_trial(study, c, (1.5 if c.custom[0][1] == faster else 1) / search.estimate(c).step_time_s)
            )
        return study.ask(study.trials[0].distributions).params["kernel"]

    assert (next_kernel("a"), next_kernel("b")) == ("a", "b")


def test_a_trial_added_to_the_study_counts_as_if_it_had_been_told():
    told, added = make_search(task_limit=6), make_search(task_limit=6)
    for candidate in told.candidates[::9][:3]:
        told.tell(candidate, "ok", 1000.0 * candidate.pp_degree)
        added.study.add_trial(finished_trial(added.study, candidate, 1000.0 * candidate.pp_degree))
    assert added.best == told.best
    assert drain(added) == drain(told) and len(added.study.trials) == 6


def test_the_study_can_be_optimized_directly():
    search = make_search()
    choices = search.study.sampler.infer_relative_search_space(search.study, None)

    def objective(trial):
        layout = {name: trial.suggest_categorical(name, axis.choices) for name, axis in choices.items()}
        return layout["micro_batch_size"] / layout["pp_degree"]

    search.study.optimize(objective, n_trials=8)
    valid, drawn = [c.as_dict() for c in search.candidates], [trial.params for trial in search.study.trials]
    assert len({valid.index(layout) for layout in drawn}) == 8
    assert search.best.as_dict() == search.study.best_params and search.ask().as_dict() not in drawn


@pytest.mark.parametrize("sampler", ["physics", "tpe"])
def test_enqueued_layouts_come_first_and_invalid_ones_are_passed_over(sampler, caplog):
    search = make_search(sampler)
    whole = search.candidates[3].as_dict()
    for layout in (
        whole,
        {"mp_degree": 4, "pp_degree": 4},
        {"mp_degree": 3},
        {"mp": 1},
        whole,
        {"pp_degree": 2, "mp_degree": 2},
    ):
        search.study.enqueue_trial(layout)
    first, second = search.ask(), search.ask()
    assert first.as_dict() == whole and (second.pp_degree, second.mp_degree) == (2, 2)
    assert caplog.text.count("is passed over") == 4


@pytest.mark.parametrize(
    "make_sampler",
    [
        lambda: "tpe",
        lambda: "random",
        Largest,
        lambda: samplers.NSGAIISampler(population_size=4, seed=0),
        lambda: samplers.QMCSampler(seed=0, warn_independent_sampling=False),
        lambda: samplers.BruteForceSampler(seed=0),
    ],
    ids=["tpe", "random", "the user's own", "NSGA-II", "QMC", "brute force"],
)
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_any_sampler_draws_each_valid_layout_once(make_sampler):
    search = make_search(make_sampler(), micro_batch_size=[1, 2, 4], use_recompute=False)
    asked = drain(search)
    assert len(asked) == len(search.candidates) and set(asked) == set(search.candidates)


def test_the_samplers_choose_differently_and_resume_as_they_would_have_gone_on():
    orders = set()
    for name in ("physics", "tpe", "gp", "random"):
        asked, resumed = drain(make_search(name, task_limit=16)), make_search(name, task_limit=16)
        for candidate in asked[:13]:
            resumed.tell(candidate, *answer(candidate))
        assert drain(resumed) == asked[13:] and len(set(asked)) == 16
        orders.add(tuple(asked))
    assert len(orders) == 4


def test_tpe_learns_what_random_does_not():
    def later_share_without_recompute(name):
        keys = {"gpus_per_node": 8, "task_limit": 30, "micro_batch_size": [1, 2], "custom_search_dim": {"k": [*"abc"]}}
        later = [c for seed in range(3) for c in drain(make_search(name, seed, **keys))[10:]]
        return sum(not c.use_recompute for c in later) / len(later)

    assert later_share_without_recompute("tpe") > later_share_without_recompute("random") + 0.15


@pytest.mark.parametrize("way", ["in the job", "as an override", "assigned to the study"])
def test_the_users_own_sampler_object_drives_the_search(way):
    sampler, keys = Largest(), job_keys(**SMALL, task_limit=3)
    job = raytuner.load_job(
        keys | ({"search_algo": {"sampler": sampler}} if way == "in the job" else {}),
        {"search_algo.sampler": sampler} if way == "as an override" else None,
    )
    search = Search(job)
    if way == "assigned to the study":
        search.study.sampler = sampler
    assert drain(search)[0].micro_batch_size == 16 and len(sampler.results) == 3


def test_another_sampler_still_ends_by_itself():
    search = Search(make_job(**SMALL, search_algo={"sampler": "tpe"}))
    assert len(drain(search)) < len(search.candidates) and "no untried layout is likely" in search.stop_reason


def test_a_sampler_that_cannot_be_used_is_reported(caplog):
    with pytest.raises(InputError, match="sampler: expected one of physics, tpe, gp, random"):
        make_search("cmaes")
    with pytest.raises(InputError, match=r"write TPESampler\(\)"):
        make_search(samplers.TPESampler)
    make_job(search_algo={"name": "grid", "sampler": "tpe"})
    assert "sampler has no effect under grid" in caplog.text


def test_the_best_trial_keeps_within_the_memory_limit():
    search = make_search(task_limit=15, max_mem_usage=1500)
    drain(search)
    assert search.study.best_params == search.best.as_dict() and search.best.micro_batch_size == 1
    assert max(trial.value or 0 for trial in search.study.trials) > search.study.best_value


@pytest.mark.parametrize("strategy", ["optuna", "grid"])
@pytest.mark.parametrize(
    "plot", ["optimization_history", "param_importances", "parallel_coordinate", "slice", "contour", "rank", "timeline"]
)
def test_optunas_plots_work(plot, strategy):
    algo = {"name": strategy, "stop_when_converged": False}
    search = make_search(search_algo=algo, task_limit=12, custom_search_dim={"shape": [[1, 2], [3]]})
    drain(search)
    assert getattr(visualization, f"plot_{plot}")(search.study).data


def test_a_trial_that_leaves_axes_out_is_ignored_with_a_warning(caplog):
    search = make_search()
    before = search.estimate(search.candidates[0])
    search.study.optimize(lambda trial: trial.suggest_categorical("micro_batch_size", [1, 2, 4, 8, 16]), n_trials=2)
    assert search.best is None and search.estimate(search.candidates[0]) == before
    assert "trial 1 of the study is ignored, as it needs all of ['mp_degree'," in caplog.text


def test_trials_copied_from_a_search_with_another_batch_size_do_not_become_its_own():
    small, large = make_search(task_limit=3), make_search(model={"global_batch_size": 32}, task_limit=3)
    drain(small)
    large.study.add_trials(small.study.trials)
    assert large.best is None and len(drain(large)) == 3
