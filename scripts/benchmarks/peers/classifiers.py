"""The classifiers that `train --label` is compared with."""

import random
import time
from collections.abc import Callable, Iterator
from typing import Any

Row = list[str]  # one text, or a pair
Predict = Callable[[list[Row]], Any]  # gives the probabilities of the sorted labels, (rows, labels)
BATCH, EPOCHS, RATE = 32, 3, 1e-4


def tfidf(rows: list[Row], labels: list[str]) -> Predict:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(grams, LogisticRegression(C=10, max_iter=300)).fit(map("\n".join, rows), labels)
    return lambda rows: model.predict_proba(map("\n".join, rows))


def minilm(rows: list[Row], labels: list[str]) -> Predict:
    import torch
    import transformers
    from sklearn.linear_model import LogisticRegression

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoder = transformers.AutoModel.from_pretrained(name)

    @torch.inference_mode()
    def embed(rows: list[Row]) -> Any:
        vectors = torch.empty(len(rows), encoder.config.hidden_size)
        for places, inputs in batches(tokenizer, rows):
            vectors[places] = (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        return torch.nn.functional.normalize(vectors).numpy()

    model = LogisticRegression(C=100, max_iter=1000).fit(embed(rows), labels)
    return lambda rows: model.predict_proba(embed(rows))


def distilbert(rows: list[Row], labels: list[str]) -> Predict:
    import torch
    import transformers

    torch.manual_seed(0)
    name, classes = "distilbert/distilbert-base-uncased", sorted(set(labels))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes))
    targets, data = torch.tensor([classes.index(label) for label in labels]), list(batches(tokenizer, rows))
    optimizer, steps = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True), EPOCHS * len(data)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 16, steps)
    in_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    model.train()
    for epoch in range(EPOCHS):
        for places, inputs in random.Random(epoch).sample(data, len(data)):
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                loss = model(**inputs, labels=targets[places]).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()

    @torch.inference_mode()
    def predict(rows: list[Row]) -> Any:
        logits = torch.empty(len(rows), len(classes))
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            for places, inputs in batches(tokenizer, rows):
                logits[places] = model(**inputs).logits.float()
        return logits.softmax(1).numpy()

    return predict


def batches(tokenizer: Any, rows: list[Row]) -> Iterator[tuple[list[int], Any]]:
    """Batches of rows of like length, each with the rows' places. Rows of one length are shuffled."""
    encoded = tokenizer(*map(list, zip(*rows, strict=True)), truncation=True)
    order = random.Random(0).sample(range(len(rows)), len(rows))
    order.sort(key=lambda place: len(encoded.input_ids[place]))
    for start in range(0, len(order), BATCH):
        places = order[start : start + BATCH]
        chosen = {key: [values[place] for place in places] for key, values in encoded.items()}
        yield places, tokenizer.pad(chosen, return_tensors="pt")


PEERS = {"TF-IDF": tfidf, "MiniLM": minilm, "DistilBERT": distilbert}


def train_and_label(
    peer: str, train: tuple[list[Row], list[str]], test: tuple[list[Row], list[str]]
) -> dict[str, float]:
    """Each table is its rows and their labels. The imports count as training, as they do for gptcli."""
    begun = time.perf_counter()
    predict = PEERS[peer](*train)
    trained = time.perf_counter()
    probabilities = predict(test[0])
    speed = len(test[0]) / (time.perf_counter() - trained)

    from gptcli.evaluation.class_scores import Predictions

    score = Predictions.of(sorted(set(train[1])), probabilities, test[1]).score(peer)
    return {
        "seconds to train": trained - begun,
        "rows/s once loaded": speed,
        "accuracy": score.accuracy,
        "macro-F1": score.macro_f1,
        "calibration error": score.calibration_error,
    }
