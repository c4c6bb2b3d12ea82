"""Benchmark runs as pytest-benchmark saves them, with made-up times."""


def saved_run(times, day="2026-01-01", tested="mine", **machine):
    """`times` maps (workload, contestant) to a median."""
    roles = {"pytorch": "reference", tested: "tested"}
    benchmarks = [
        {
            "name": f"test_latency[{workload}-{contestant}]",
            "fullname": f"bench/test_latency.py::test_latency[{workload}-{contestant}]",
            "group": workload,
            "stats": {"median": median},
            "extra_info": {
                "contestant": contestant,
                "role": roles.get(contestant, "peer"),
                "ratio": median / times[workload, "pytorch"],
            },
        }
        for (workload, contestant), median in times.items()
    ]
    kind = {"refcompiler_schema": 1, "hardware": "H100", "executor": "e", "backend": tested}
    return {
        "machine_info": {**kind, **machine},
        "datetime": f"{day}T12:00:00+00:00",
        "benchmarks": benchmarks,
    }
