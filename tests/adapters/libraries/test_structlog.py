from testkit.both_ways import same_output

MODULE = """
    import structlog
    structlog.configure(processors=[structlog.processors.KeyValueRenderer()])
    log = structlog.get_logger()

    def work():
        log.warning("in a module", password="hunter2")
"""


def test_events_pass_the_callers_processors_and_reach_its_logger(tmp_path):
    printed = same_output(
        tmp_path,
        """
        import logging, structlog, mine
        from structlog import contextvars, processors, stdlib

        def redact(_logger, _method, event):
            if event["event"] == "drop":
                raise structlog.DropEvent
            return {key: value for key, value in event.items() if key != "password"}

        where = processors.CallsiteParameterAdder([processors.CallsiteParameter.LINENO])
        chain = [contextvars.merge_contextvars, redact, where, processors.format_exc_info]
        structlog.configure(
            [*chain, processors.JSONRenderer(sort_keys=True)],
            wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
            logger_factory=structlog.WriteLoggerFactory(open("run.log", "w")),
        )
        log = structlog.get_logger("app")
        bound = log.bind(job=1)

        def speak():
            log.debug("detail")
            log.info("drop")
            with contextvars.bound_contextvars(step=2):
                bound.info("news", password="hunter2")
            try:
                1 / 0
            except ZeroDivisionError:
                log.exception("failed")

        contextvars.bind_contextvars(request="outer")
        task(speak), call(speak), call(mine.work)
        print(open("run.log").read())

        with structlog.testing.capture_logs() as captured:
            call(lambda: log.info("captured", number=1))
        print(captured)

        logging.basicConfig(stream=sys.stdout, level="INFO")
        logging.root.handlers[0].setFormatter(stdlib.ProcessorFormatter(processor=processors.KeyValueRenderer(True)))
        chain = [stdlib.filter_by_level, stdlib.add_logger_name, redact, stdlib.ProcessorFormatter.wrap_for_formatter]
        structlog.configure(chain, stdlib.BoundLogger, logger_factory=stdlib.LoggerFactory())
        call(mine.work)
        """,
        modules={"mine": MODULE},
    )
    assert printed.count('"request": "outer", "step": 2') == 2
    assert "event='in a module' logger='mine'" in printed
    assert "hunter2" not in printed
