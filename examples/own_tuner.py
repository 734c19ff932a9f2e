"""raytuner's search space, Searcher, scheduler and Trainable in a Ray Tune `Tuner` of your own.

python examples/own_tuner.py examples/llama/cpu.yaml
"""

import sys
from pathlib import Path

from ray import tune

import raytuner
from raytuner.tune import LayoutSearcher, ShortTrialScheduler, local_ray, param_space, trainable

job = raytuner.load_job(sys.argv[1])
search = raytuner.Search(job)
out = Path("raytuner-results/own_tuner").absolute()

# On a cluster, call ray.init(address=...) instead, and leave out cpu=True.
with local_ray(gpus=search.candidates[0].num_gpus):
    results = tune.Tuner(
        trainable(job, out / "trials", cpu=True),
        param_space=param_space(job),
        tune_config=tune.TuneConfig(
            search_alg=LayoutSearcher(search),
            scheduler=ShortTrialScheduler(search),
            num_samples=-1,  # the searcher says when it has finished
            max_concurrent_trials=1,
            reuse_actors=True,  # saves seconds on every trial
        ),
        run_config=tune.RunConfig(storage_path=str(out), verbose=0),
    ).fit()

best = results.get_best_result("metric", "max" if job.metric_cfg.maximize else "min")
print("best:", best.metrics["metric"], search.best.as_dict())
