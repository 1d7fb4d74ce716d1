"""An adapter for each runtime. A target's `runtime` names one, with dashes for underscores.

An adapter is sent as source to wherever its runtime is, so it is Python 3.6, and imports only numpy, the protocol, the
files here that begin with an underscore, and (inside its functions) the vendor's package. It has:

    TITLE, PACKAGES  the runtime's name, and what pip must install for it
    BUILT, RAN       what the summary says that it did with a model that it only built, or also ran
    release()        imports the package, and gives its version
    run(request)     the outputs for each feed, or None if the model was built and not run; any exception is a refusal

and may have:

    reason(error, log)   the runtime's own words, from the exception's text and all that was printed
    placement_in(log)    the `Placement` that a run printed; `run` can instead hand one to `request.place`
    NOTE                 a sentence for those who lack it
    PROGRAM              the program whose printed command it follows; `settings["words"]` is that command
    REFUSAL_IN_LOG       a pattern for a line that means a refusal, although the run succeeded
"""
