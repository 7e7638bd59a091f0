"""Writes a kernel's calls to pack and multiply weights, and to add up their gradients."""

from rnn_jax.compiler.native import strategy as rules
from rnn_jax.compiler.native.code import F32, I32, I64, PTR, Value, vector
from rnn_jax.compiler.native.host import host
from rnn_jax.compiler.native.memory import Memory, Position, stride_for
from rnn_jax.compiler.native.packing import pack
from rnn_jax.compiler.native.pairs import MULTIPLY_PAIRS, half, pair_columns, pair_rows
from rnn_jax.compiler.native.products import MULTIPLY, Panels, Strided, multiply, padded
from rnn_jax.compiler.native.program import Matrix, Sum
from rnn_jax.compiler.native.schedule import Multiplication, Place, Total
from rnn_jax.compiler.native.sharing import Part, Sharing
from rnn_jax.compiler.phases import Phase


class MatrixWork:
    def __init__(self, memory: Memory, sharing: Sharing) -> None:
        self.memory, self.sharing, self.code, self.size = memory, sharing, memory.code, memory.size
        self.schedule, self.strategy = memory.schedule, memory.strategy
        self.brief = memory.length * memory.rows <= rules.UNPACKED_ROWS

    def _given(self, matrix: Matrix, instance: Value) -> Value:
        return self.memory.array(matrix.array.node, instance).at(self.size(matrix.offset))

    def _pitch(self, matrix: Matrix) -> int:
        """The stride of a matrix's rows if it is read where it lies, and 0 if it is packed."""
        whole_vectors = matrix.strides[1] == 1 and matrix.shape[1] % host().lanes == 0
        return matrix.strides[0] * (self.brief and whole_vectors and not matrix.rounded)

    def pack(self, instance: Value, packed_for: Value) -> None:
        with self.sharing.shared() as part:
            for matrix in self.schedule.matrices:
                node, (depth, columns) = matrix.array.node, matrix.shape
                another = self.size(node in self.memory.mapped).differs(0) & packed_for.differs(instance)
                with self.code.when(((packed_for < 0) | another) & self.size(self._pitch(matrix)).equals(0)):
                    pack(
                        self.code,
                        self._given(matrix, instance),
                        self.size(depth),
                        map(self.size, matrix.strides),
                        self.sharing.panels(columns, part),
                        self.memory.packed(matrix),
                        self.size(matrix.rounded),
                        int(matrix.in_pairs),
                    )

    def product(self, product: Multiplication, at: Position, part: Part) -> None:
        phase, (depth, columns) = product.stage.phase, product.matrix.shape
        stepwise = phase == Phase.DURING
        start, count, panels = self.sharing.divided(at.rows if stepwise else at.rows * at.steps, columns, part)

        if stepwise and self.strategy.by_columns:  # to and fro, to meet the weights that are still in the cache
            panels = panels.reversed_if((self.code.integer(at.step) & 1).differs(0))

        def rows_of(place: Place, written: bool) -> Strided:
            stride = self.memory.row_stride(place.source, at, phase)
            first = self.memory.address(place.source, at, next_step=written)
            return Strided(first.at(start * stride + self.size(place.offset)), stride)

        left, pitch = rows_of(product.operand, False), self.size(self._pitch(product.matrix))
        if product.matrix.in_pairs:
            given, left = left, Strided(self.memory.pairs, self.size(stride_for(half(depth))))
            pair_columns(self.code, given, count, self.size(depth), left)
            depth = half(depth)
        weights = pitch.equals(0).select(self.memory.packed(product.matrix), self._given(product.matrix, at.instance))
        multiply(
            self.code,
            count,
            self.size(depth),
            self.size(rules.even_blocks(depth, rules.DEPTH_BLOCK)),
            panels._replace(columns=self.size(padded(columns))),  # working memory has room for whole vectors
            left,
            Strided(weights, pitch),
            rows_of(Place(product.target), True),
            add=0,
            few=self.size(stepwise and self.strategy.few_rows),
            function=MULTIPLY_PAIRS if product.matrix.in_pairs else MULTIPLY,
        )

    def _operand(self, place: Place, at: Position) -> Strided:
        first = self.memory.address(place.source, at).at(self.size(place.offset))
        return Strided(first, self.memory.row_stride(place.source, at, Phase.AFTER))

    def sum(self, total: Total, result: Value, at: Position, part: Part, add: Value) -> None:
        width, depth = total.sum.right.width, at.rows * at.steps
        start, count, panels = self.sharing.divided(self.size(total.sum.height), width, part)
        if total.left is None:
            (one := self.code.allocate(F32)).store(self.code.constant(F32, 1))
            left = Strided(one, 0, 0)
        else:
            first, stride, _ = self._operand(total.left, at)
            left = Strided(first.at(start), 1, stride)
        target = Strided(result.at(start * self.size(width)), self.size(width))
        block = self.size(rules.even_blocks(self.strategy.block_rows * self.strategy.chunk_steps, rules.SUM_BLOCK))
        right = self._operand(total.right, at)
        if total.sum.in_pairs:
            left, right = self._in_pairs(total.sum, left, count, right, panels, depth)
            multiply(self.code, count, half(depth), block, panels, left, right, target, add, 0, MULTIPLY_PAIRS)
        else:
            multiply(self.code, count, depth, block, panels, left, right, target, add, few=int(total.left is None))

    def _in_pairs(
        self, total: Sum, left: Strided, count: Value, right: Strided, panels: Panels[Value], depth: Value
    ) -> tuple[Strided, Strided]:
        """A sum's operands: `count` columns of the left one, and these panels of the right one."""
        lefts = Strided(self.memory.pairs, self.size(stride_for(total.height)))
        rights = Strided(lefts.start.at(half(depth) * lefts.row), self.size(stride_for(total.right.width)))
        first, stop = panels.span(panels.first)[0], panels.span(panels.stop)[0].at_most(panels.columns)
        pair_rows(self.code, Strided(left.start, left.depth), depth, count, lefts)
        source, target = (v._replace(start=v.start.at(first)) for v in (right, rights))
        pair_rows(self.code, source, depth, stop - first, target)
        return Strided(lefts.start, 1, lefts.row), rights

    def scatter(self, total: Total, table: Value, at: Position, part: Part, add: Value) -> None:
        """Each thread adds its own columns of every row to the table's row that the index names, if any."""
        code, lanes, width = self.code, host().lanes, self.size(total.sum.right.width)
        vectors = self.size(-(-total.sum.right.width // lanes))
        start, stop = (v * lanes for v in self.sharing.span(vectors, part))
        stop = stop.at_most(width)
        with code.when(add.equals(0)), code.range(0, self.size(total.sum.height)) as row:
            code.call(
                "memset", PTR, table.at(row * width + start), code.constant(I32, 0), (stop - start).at_least(0) * 4
            )
        assert total.left is not None
        indices, terms = self._operand(total.left, at), self._operand(total.right, at)
        with code.range(0, at.rows * at.steps) as row:
            index = indices.start.at(row * indices.row).load(I32).cast("sext", I64)
            target, source = table.at(index * width), terms.start.at(row * terms.row)

            def add_vector(column: Value, mask: Value | None) -> None:
                place = target.at(column)
                place.store(place.load(vector(F32), mask) + source.at(column).load(vector(F32)), mask)

            with code.when(index >= 0):
                with code.range(start, stop & -lanes, lanes) as column:
                    add_vector(column, None)
                with code.range((stop & -lanes).at_least(start), stop, lanes) as column:
                    add_vector(column, code.first_lanes(stop - column))
