def add_bench_commands(a,b): pass
