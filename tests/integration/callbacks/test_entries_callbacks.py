"""A schedule of entries under Hugging Face's `Trainer`, with a resume."""

import transformers
from support.models import assert_equal, weights
from support.tokens import TOKENS, config, moved_rows

from freezable.transformers import FreezeCallback

STAGES = {
    0: "transformer.wte.weight[9:], lm_head.weight[9:]",
    2: "transformer.wte.weight[6:], lm_head.weight[6:], transformer.h",
}


def test_rows_that_are_released_in_stages_resume_exactly(tmp_path):
    def fit(checkpoint=None):
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(config())
        before = model.lm_head.weight.detach().clone()
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=1, weight_decay=0.1, use_cpu=True, report_to=[]
        )
        data = [{"input_ids": TOKENS, "labels": TOKENS}] * 8
        callbacks = [FreezeCallback(STAGES, unit="step")]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        assert moved_rows(model.lm_head.weight, before) == [6, 7, 8, 9, 10]
        return weights(model)

    whole = fit()
    for checkpoint in ("checkpoint-3", "checkpoint-2", "checkpoint-1"):
        assert_equal(fit(checkpoint), whole)
