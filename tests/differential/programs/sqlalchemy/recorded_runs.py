"""The function stores a row through the script's declarative classes."""

# word: TransferError.*class Run.*a module of its own
# varies: runs.db
from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import coexist

URL = "sqlite:///runs.db"


class Base(DeclarativeBase):
    pass


class Run(Base):
    __tablename__ = "runs"
    id: Mapped[int] = mapped_column(primary_key=True)
    loss: Mapped[float]


@coexist.task
def train(rate):
    with Session(create_engine(URL)) as session:
        session.add(Run(loss=rate**2))
        session.commit()
        return session.scalars(select(Run.id).where(Run.loss < 1)).all()


def main():
    engine = create_engine(URL)
    Base.metadata.create_all(engine)
    train(0.5)
    with Session(engine) as session:
        print([(run.id, run.loss) for run in session.scalars(select(Run))])


if __name__ == "__main__":
    main()
