"""The few lines with which a run says what it is about to do."""

import math

from truestep.state import State


def introduce(state: State) -> str:
    engine = state.engine
    config, ranks = engine.config, engine.data.size
    weights, trainable = engine.weights(), {}
    for name, parameter in engine.parameters().items():
        trainable[name] = (math.prod(weights.get(name, parameter).shape), parameter.requires_grad)
    everyone = {
        name: each
        for own in engine.world.all_gather_object(trainable)
        for name, each in own.items()
    }
    total = sum(size for size, _ in everyone.values())
    frozen = sum(size for size, learns in everyone.values() if not learns)
    resting = sum(not module.training for module in engine.model.modules())

    model = [f"{total:,} parameters"]
    model += [f"{total - frozen:,} trainable"] * bool(frozen)
    model += [f"{resting:,} modules left in eval mode"] * bool(resting)
    layout = [engine.describe(), config.precision, *["compiled"] * bool(config.compile)]

    share = math.ceil(config.batch_size / ranks)
    micro = min(share, state.feed.micro_batch_size)
    batch = [f"{config.batch_size:,} samples a step"]
    batch += [f"at most {config.batch_tokens or 0:,} tokens"] * bool(config.batch_tokens)
    batch += [f"{share:,} on each of {ranks} ranks"] * (ranks > 1)
    batch += [f"in {math.ceil(share / micro)} micro-batches of {micro:,}"] * (micro < share)
    batch += [f"{state.total_steps or 0:,} steps in all"] * bool(state.total_steps)
    lines = {"Model": model, "Layout": layout, "Batch": batch}
    return "\n".join(f"{label}: {', '.join(parts)}" for label, parts in lines.items())
