"""Training methods: what a run learns from, and by which loss. Each is one file, and a line in `METHODS`."""

from gptcli.config.schema import Config
from gptcli.data.corpus import Corpus
from gptcli.training.methods.classifier import Classification
from gptcli.training.methods.distillation import Distillation
from gptcli.training.methods.dpo import Dpo
from gptcli.training.methods.future_tokens import DistilledFutureTokens, FutureTokens, HeadsOnly
from gptcli.training.methods.grpo import Grpo
from gptcli.training.methods.next_token import Method
from gptcli.training.methods.on_policy import OnPolicy
from gptcli.training.methods.prompt_distillation import PromptDistillation
from gptcli.training.planning.start import Start

# A run takes the first that applies to it.
METHODS: list[type[Method]] = [
    Classification,
    Grpo,
    PromptDistillation,
    Dpo,
    HeadsOnly,
    DistilledFutureTokens,
    FutureTokens,
    Distillation,
    Method,  # next-token prediction
]


def choose_method(config: Config, corpus: Corpus, start: Start) -> Method:
    kinds: list[type[Method]] = [OnPolicy, *METHODS]
    for settle in dict.fromkeys(kind.settle for kind in kinds):  # once each, though subclasses share it
        config = settle(config, corpus, start)
    return next(method for kind in METHODS if (method := kind(config, corpus, start)).applies())
