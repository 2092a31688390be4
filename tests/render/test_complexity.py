from analyzer.render.complexity import Column, Item, Layer, architecture, complexity_rows, parameter_rows

ITEMS = [
    Item("", -1, 42),
    Item("pool", 0, None),
    Item("relu", 0, None),
    Item("block", 0, 35),
    Item("block.fc", 3, 35),
    Item("block.fc.weight", 4, 35, (5, 7)),
    Item("spare", 0, 7),
    Item("spare.bias", 6, 7, (7,)),
]
FLOPS = {"": 7_000_009, "pool": 9, "block": 7_000_000, "block.fc": 7_000_000}


def test_rows_fold_drop_and_blank():
    assert complexity_rows(ITEMS, [Column(FLOPS, {"spare"})], max_depth=3, show_shapes=True) == [
        ["model", "42", "7M"],
        [" block.fc", " 35", " 7M"],
        ["  block.fc.weight", "  (5, 7)", ""],
        [" spare", " 7", " "],
        ["  spare.bias", "  (7,)", ""],
        [" pool", "", " 9"],
    ]


def test_work_that_rounding_hides_keeps_its_row():
    rows = complexity_rows(ITEMS, [Column(FLOPS | {"block": 7_000_001})], max_depth=2, show_shapes=False)
    assert rows[1:3] == [[" block", " 35", " 7M"], ["  block.fc", "  35", "  7M"]]


def test_parameter_rows_stop_at_the_depth():
    assert parameter_rows(ITEMS, max_depth=1) == [["model", "42"], [" block", " 35"], [" spare", " 7"]]


def test_depth_is_not_limited_by_the_stack():
    depth = 2000
    items = [Item("m" * level, level - 1, depth - level) for level in range(depth)]
    assert len(complexity_rows(items, [], max_depth=depth, show_shapes=False)) == depth
    layers = [Layer(level, "m", "m" * level, "Block") for level in range(depth)]
    assert architecture(layers, {}, {}).endswith("\n    )\n  )\n)")
