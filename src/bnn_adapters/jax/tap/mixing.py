"""Whether a traced function has any operation through which rows could affect each other."""

from bnn_adapters.jax.tap.graph import Graph, Node, Value

_ALONG_AN_AXIS = ("sort", "rev", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


def telltale_rows(graph: Graph) -> int:
    """A number of rows that divides no length in a one-row graph, and so marks their axis."""
    lengths = {n for node in graph.walk() for value in node.inputs for n in value.shape if n}
    primes = (n for n in range(5, 10**4) if all(n % k for k in range(2, n)))
    return next(prime for prime in primes if all(length % prime for length in lengths))


def may_mix(graph: Graph, rows: int) -> bool:
    """Whether a graph for `telltale_rows` sums, sorts or numbers its rows, or pairs them up."""

    def axes(value: Value) -> int:
        return sum(length % rows == 0 for length in value.shape if length)

    def mixes(node: Node) -> bool:
        before, after = (max(map(axes, some), default=0) for some in (node.inputs, node.outputs))
        if node.name == "scan":
            return bool(node.params["length"] % rows == 0)
        if node.name == "broadcast_in_dim":
            return after > 1
        return before != after or bool(after and node.name in _ALONG_AN_AXIS)

    return any(mixes(node) for node in graph.walk())
