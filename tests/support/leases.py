"""A lender's memory without a daemon around it."""

from contextlib import asynccontextmanager

from edgeserve.daemon.hosting.account import Loan
from edgeserve.errors import UserError


class Budget:
    def __init__(self, size_bytes=4 * 10**9):
        self.size_bytes, self.loans = size_bytes, []

    @asynccontextmanager
    async def lend(self, borrower, size_bytes):
        if size_bytes + sum(loan.size_bytes for loan in self.loans) > self.size_bytes:
            raise UserError("It has no \x1broom.")
        self.loans.append(loan := Loan(borrower, size_bytes))
        try:
            yield loan
        finally:
            self.loans.remove(loan)
