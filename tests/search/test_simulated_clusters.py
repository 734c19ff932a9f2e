"""Guards the quality of the default search, on seeded, made-up clusters whose formulas are not those of its physics."""

import statistics

from raytuner import Search
from tests.simulated_cluster import CAPACITY_MIB, SimulatedCluster

CLUSTERS = 12


def scores(strategy, most_trials=40):
    """For each cluster: the winner's share of the best speed, and the status of each trial."""
    results = []
    for cluster in map(SimulatedCluster, range(CLUSTERS)):
        search, statuses = Search(cluster.job(search_algo=strategy)), []
        while len(statuses) < most_trials and (candidate := search.ask()) is not None:
            search.tell(candidate, *(result := cluster.run(candidate)))
            statuses.append(result[0])
        fastest_s = min(cluster.seconds(c) for c in search.candidates if cluster.memory_mib(c) <= CAPACITY_MIB)
        results.append((fastest_s / cluster.seconds(search.best) if search.best else 0, statuses))
    return results


def test_the_default_search_ends_on_the_best_layout_in_few_trials():
    shares, statuses = zip(*scores("optuna"))
    assert sum(share >= 0.98 for share in shares) >= CLUSTERS - 1 and min(shares) > 0.95
    assert statistics.fmean(map(len, statuses)) <= 16
    assert statistics.fmean(each.count("oom") for each in statuses) <= 1.5


def test_these_clusters_are_too_hard_for_luck():
    assert sum(share >= 0.98 for share, _ in scores("random", most_trials=10)) <= CLUSTERS // 2
