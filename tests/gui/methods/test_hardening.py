def test_harden_shows_a_verdict_the_three_numbers_and_a_new_model(user, digits, tmp_path):
    user.set_up_for_training(tmp_path, digits, evaluation=10, training=32)
    user.run("Harden", "Harden", preset="quick", epsilon=0.3, epochs=1, min_robust_accuracy="100%")
    summary = user.view.result.summary
    assert summary["verdict"] == "fail"
    assert "hardened" in user.bench.overview.models[summary["model"]].name
    assert user.chart("Training loss") and user.chart("Accuracy in training")
    assert {"New model: fresh attack", "New model: clean"} <= set(user.view.columns["set"])
