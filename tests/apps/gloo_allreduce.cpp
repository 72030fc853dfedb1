// One rank of Gloo's ring all-reduce, which checks each sum. Arguments: RANK RANKS DEVICE FOLDER.
#include <gloo/allreduce_ring.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

int main(int count, char** arguments) {
  if (count != 5) return 2;
  const int rank = std::stoi(arguments[1]), ranks = std::stoi(arguments[2]), size = 1 << 18;
  auto device = gloo::transport::ibverbs::CreateDevice({arguments[3], 1, 0});
  gloo::rendezvous::FileStore store(arguments[4]);
  const auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
  context->connectFullMesh(store, device);

  std::vector<int> numbers(size);
  gloo::AllreduceRing<int> sum(context, {numbers.data()}, size);
  for (int round = 0; round < 5; ++round) {
    for (int i = 0; i < size; ++i) numbers[i] = (i + round) * (rank + 1);
    sum.run();
    for (int i = 0; i < size; ++i) {
      if (numbers[i] != (i + round) * ranks * (ranks + 1) / 2) return 1;
    }
  }
  std::puts("correct");
  std::fflush(stdout);
  // Gloo's collectives and barriers do not wait for their last sends, and their destructors abort
  // if one has not completed. So the ranks meet in the store, and destroy nothing.
  store.set("done" + std::to_string(rank), {'1'});
  for (int other = 0; other < ranks; ++other) store.wait({"done" + std::to_string(other)});
  std::_Exit(0);
}
