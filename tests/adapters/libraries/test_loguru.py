from testkit.both_ways import same_output

MODULE = """
    import sys
    from loguru import logger
    logger.remove()
    logger.level("NOTICE", no=27)
    logger.add("run.log", mode="w", format="{message}")
    logger.info("imported")

    def work():
        logger.log("NOTICE", "in a module")
"""


def test_records_reach_the_callers_patcher_filters_and_sinks(tmp_path):
    printed = same_output(
        tmp_path,
        """
        import logging, threading, mine
        from loguru import logger

        layout = "<level>{level}</level> {name}:{function}:{line} {message} {extra}"
        console = logger.add(sys.stdout, format=layout, level="INFO", colorize=True, diagnose=False, backtrace=False)
        seen = []
        logger.add(lambda message: seen.append(message.record["message"]), filter=lambda r: "job" in r["extra"])
        logger.configure(patcher=lambda record: record.update(message=record["message"].replace("hunter2", "***")))
        bound = logger.bind(job=1).patch(lambda record: record["extra"].update(patched=True))

        @logger.catch
        def fail():
            raise ValueError("expected")

        def speak():
            own = []
            sink = logger.add(own.append, format="{message} {extra}")
            logger.debug("detail")
            with logger.contextualize(step=2):
                bound.opt(colors=True).info("<red>key</red> {}", "value")
            logger.warning("hunter2")
            logger.remove(sink)
            try:
                1 / 0
            except ZeroDivisionError:
                logger.exception("failed")
            return own

        with logger.contextualize(request="outer"):
            print(task(speak))
        print(call(speak))
        call(mine.work)
        logger.disable("mine")
        call(mine.work)
        logger.remove(console)
        call(speak)
        call(fail)
        print(seen, open("run.log").read().partition("failed")[0], "expected" in open("run.log").read())
        """,
        modules={"mine": MODULE},
    )
    assert "['key value', 'key value', 'key value'] imported\ndetail\nkey value\n***\n True" in printed
    assert printed.count("in a module") == 1
