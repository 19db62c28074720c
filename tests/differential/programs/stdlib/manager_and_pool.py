"""Tasks report to a Manager's objects, and go to a pool."""

import multiprocessing

import coexist


@coexist.task
def score(fold, scores, progress, lock):
    with lock:
        scores[fold] = fold / 4
    progress.put(fold)


@coexist.task
def square(x):
    return x * x


def main():
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager:
        scores, progress = manager.dict(), manager.Queue()
        score(1, scores, progress, manager.Lock())
        print(dict(scores), progress.get())
    with context.Pool(1) as pool:
        print(pool.map(square, [2, 3]))


if __name__ == "__main__":
    main()
