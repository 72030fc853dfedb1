"""What the tests of the managed subnet share: topologies, and reading the diagnostic tools."""

import re


def fields_of(text):
    """Of lines such as `Lid:.......1`, `lid.......0x1` and `State: Active`."""
    return dict(re.findall(r"^\s*([\w #]+?)(?::\.*|\.{2,})[ \t]*(\S.*?)\s*$", text, re.MULTILINE))


def records_of(text):
    """The fields of each record that saquery has printed."""
    parts = re.split(r"^\w+ ?\w* dump:\n", text, flags=re.MULTILINE)
    return [fields_of(part) for part in parts[1:]]


def port_file(fabric, device, name):
    return fabric.run("cat", f"/sys/class/infiniband/{device}/ports/1/{name}").strip()


def lid_of(fabric, device):
    return int(port_file(fabric, device, "lid"), 16)


def guid_of(index):
    """Of port 1 of the mlx4 with this index."""
    return 0x0002c90300500001 + ((index + 1) << 8)


def fat_tree(leaves, spines, hosts_per_leaf):
    """As TOML. A leaf has its hosts on its first ports, and then one cable to each spine."""
    text = f'[[adapter]]\nmodel = "mlx4"\nports = "ib"\ncount = {leaves * hosts_per_leaf}\n'
    for kind, count, ports in ("leaf", leaves, hosts_per_leaf + spines), ("spine", spines, leaves):
        text += "".join(f'[[switch]]\nname = "{kind}{n}"\nports = {ports}\n' for n in range(count))
    for leaf in range(leaves):
        ends = [f"mlx4_{leaf * hosts_per_leaf + n}:1" for n in range(hosts_per_leaf)]
        ends += [f"spine{n}:{leaf + 1}" for n in range(spines)]
        for port, end in enumerate(ends, 1):
            text += f'[[cable]]\nfrom = "leaf{leaf}:{port}"\nto = "{end}"\n'
    return text


def trace(fabric, source, destination):
    """The nodes after the source that ibtracert shows, each after the port that led to it."""
    return re.findall(r'^\[(\d+)\] -> .* "(.*)"$', fabric.run("ibtracert", source, destination),
                      re.MULTILINE)


def pingpong(fabric, server, client, kind="rc"):
    outputs = fabric.both_ends(f"ibv_{kind}_pingpong", "-n", 20, "-s", 1024, "-c",
                               server=["-d", server], client=["-d", client])
    for output in outputs:
        assert "20 iters in" in output and "invalid data" not in output


class Stream:
    """An RC stream that checks its bytes, and runs until `finish`."""

    def __init__(self, fabric, compile_c, source, destination):
        self.program = fabric.start(compile_c("cc", "numbered_stream.c", "-libverbs"), source,
                                    destination)

    def counts(self):
        return [int(count) for count in re.findall(r"(\d+) messages arrived", self.program.output)]

    def goes_on(self):
        """Waits until messages have arrived that were sent after this call."""
        known = len(self.counts())
        self.program.say()
        self.program.wait_for(lambda: len(self.counts()) > known, "more messages arrived")

    def finish(self):
        """Gives the number of messages."""
        self.program.finish()
        return self.counts()[-1]
