"""Each finding's stable code, with what was seen, its likely cause and what to do."""

from robaudit.results.records import Finding

_TRACED = "The search differentiates a trace of the forward pass instead."

MESSAGES = {
    "gradient_missing": (
        "The outputs are not connected to the input by any gradient. Look in the wrapper for "
        f"detach(), no_grad, an integer cast or a trip through NumPy. {_TRACED}"
    ),
    "gradient_zero": (
        "The gradient is zero although the outputs move with the input. Look in the wrapper for "
        f"rounding, a threshold or saturation; declare rounding as a quantize step. {_TRACED}"
    ),
    "gradient_not_finite": (
        "The gradient holds NaN or infinity. Look for a root, logarithm or division at zero, also "
        f"in the unused branch of torch.where. {_TRACED}"
    ),
    "gradient_wrong": (
        "The gradient disagrees with finite differences. Look for a custom backward pass, a hook, "
        f"or a part of the model or input that is detached or rounded. {_TRACED}"
    ),
    "gradient_noisy": (
        "The gradient is right only over distances far below epsilon, so some step in the model "
        "oscillates or is a steep staircase. The search averages it over input noise; remove that "
        "step if it is not deployed."
    ),
    "gradient_unusable": (
        "No gradient could be made to agree with the outputs, so no survivor counts as robust. "
        "Part of the model probably runs outside PyTorch or is not differentiable; audit a "
        "differentiable version of it."
    ),
    "flat_outputs": (
        "The outputs do not move with the input, so a search has nothing to follow and no "
        "survivor counts as robust. Check the weights and the preprocessing, and return logits "
        "rather than decisions."
    ),
    "outputs_are_probabilities": (
        "The outputs add up to 1, although model.output says logits. They are treated as "
        "probabilities; set model.output to probabilities, or drop the final softmax."
    ),
    "outputs_saturated": (
        "A final softmax, tanh or the like flattens the outputs and hides how near a decision "
        "is. The search uses the scores before it; returning those would make the audit faster."
    ),
    "non_finite_outputs": (
        "The model returned NaN or infinity for a legal input, which is neither a success nor "
        "survival. Look for overflow, a division by zero or damaged weights."
    ),
    "randomized": (
        "The outputs differ from call to call. Gradients are averaged, and a counterexample must "
        "succeed on at least 66 of 100 draws. If this is not meant, look for dropout or noise "
        "that ignores eval mode."
    ),
    "undecided_draws": (
        "A candidate fooled the randomized model on about half of the draws: too few for a "
        "counterexample, too many for survival. Such samples lie on the decision boundary."
    ),
    "batch_dependent": (
        "A sample's outputs depend on the others in its batch, so each is run alone and no "
        "survivor counts as robust. Look for batch norm without running statistics, or a mean or "
        "maximum taken over the whole batch."
    ),
    "outputs_jump": (
        "The outputs jump within epsilon, and no gradient shows a jump. Look for binned features, "
        "top-k or a hard gate. Every sample gets a longer search, and a random one."
    ),
    "gradient_free_stronger": (
        "A few random queries got further than gradients did, so the gradients mislead. Every "
        "sample gets a longer search and Square; look for steep or saturating steps in the model."
    ),
    "unbounded_attack_fails": (
        "Even with no limit on epsilon, gradients changed no prediction, so every sample gets a "
        "longer search and Square. Check data.range, the preprocessing and the weights."
    ),
    "output_keeps_its_sign": (
        "The model's single output is read as a logit, but no input found changes its sign, so no "
        "survivor counts as robust. If it is a probability, set model.output to probabilities."
    ),
    "broken_by_noise": (
        "Random noise of this size already changes most predictions, so the result says little "
        "about attacks. Check that epsilon is in raw units, and that the preprocessing is right."
    ),
    "candidate_out_of_bounds": (
        "The judge refused a candidate as outside epsilon or the domain, so the sample was not "
        "searched as asked. Check that the clean input fits threat.encoding and data.range."
    ),
    "codec_out_of_ball": (
        "Encoding alone moves the input further than epsilon, so files within reach could not be "
        "searched and the sample is not called unbroken. Raise epsilon or the quality; if the "
        "service recompresses what it receives, use the jpeg or quantize preprocessing step."
    ),
}


def finding(code: str) -> Finding:
    return Finding(code, MESSAGES[code])
