"""The loop of transformers' ``generate``: prefill and decoding apart, and thousands of steps from a dozen.

From one step of decoding to the next, the cache grows by a token and the cost by a fixed amount. So we trace a few
steps, grow the loop's state by many tokens at once, and trace a few more. The steps on both sides of such a *gap* must
lie on one straight line. If they do, the gap's sum follows from its two ends; if not, the pass is run again with more
steps inside it.

    watch       hears of the loop's steps, and makes the gaps
    growth      how the state changes in a step, and the same for many
    schedule    which steps are traced
    checking    whether the gaps were sound
"""
