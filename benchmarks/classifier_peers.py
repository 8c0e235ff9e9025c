"""What a classifier is compared with. Each peer learns from rows, and gives a label for each of some texts."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout

Row = dict[str, str]
Labeller = Callable[[list[str]], list[str]]

_TEXTS_AT_A_TIME = 25


def tf_idf(rows: list[Row], _model: str) -> Labeller:
    """scikit-learn's logistic regression, with its regularisation chosen by cross-validation."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, KFold
    from sklearn.pipeline import make_pipeline

    steps = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(max_iter=1000))
    grid = {"logisticregression__C": [1, 10, 100], "tfidfvectorizer__ngram_range": [(1, 1), (1, 2)]}
    search = GridSearchCV(steps, grid, cv=KFold(3))
    search.fit([row["text"] for row in rows], [row["category"] for row in rows])
    return lambda texts: list(search.predict(texts))


def trl(rows: list[Row], model: str) -> Labeller:
    """`SFTTrainer` with no setting changed, which trains every weight, and then greedy generation."""
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    def said(role: str, text: str) -> list[Row]:
        return [{"role": role, "content": text}]

    chats = [{"prompt": said("user", row["text"]), "completion": said("assistant", row["category"])} for row in rows]
    with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
        config = SFTConfig(out, use_cpu=not torch.cuda.is_available(), save_strategy="no")
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(chats))
        trainer.train()
    tuned, tokenizer = trainer.model.eval(), AutoTokenizer.from_pretrained(model, padding_side="left")
    longest = max(len(tokenizer.encode(row["category"])) for row in rows)

    def label(texts: list[str]) -> list[str]:
        answers: list[str] = []
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            prompts = [said("user", text) for text in texts[start : start + _TEXTS_AT_A_TIME]]
            batch = tokenizer.apply_chat_template(
                prompts, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
            ).to(tuned.device)
            ids = tuned.generate(**batch, max_new_tokens=longest + 1, do_sample=False, use_cache=True)
            answers += tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return [answer.strip() for answer in answers]

    return label


PEERS = {"tf-idf": tf_idf, "trl": trl}
