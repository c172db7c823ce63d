from orchestrator.trainer.trainer import UpdateMetrics


def test_update_metrics_keep_their_stored_keys_and_order():
    metrics = UpdateMetrics("no signal", 1.0, 2.0, 3.0, 4, 5, 6, 7).to_metrics()

    assert list(metrics.items()) == [
        ("skipped", "no signal"),
        ("loss", 1.0),
        ("grad_norm", 2.0),
        ("sampler_kl", 3.0),
        ("raw_tokens", 4),
        ("unique_tokens", 5),
        ("masked_tokens", 6),
        ("flops", 7),
    ]
