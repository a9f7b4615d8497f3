#include "pass.h"

#include <algorithm>

#include "kernels.h"
#include "require.h"

namespace foredraft {

Pass::Pass(int count) : count(count) { require(count >= 0, "a negative number of rows"); }

Pass::Pass(std::vector<SequenceRows> given) : sequences(std::move(given)) {
  for (int index = 0; index < int(sequences.size()); ++index) {
    const auto& [pages, committed, parents, fresh] = sequences[index];
    require(
        pages.size() <= 1 << 24 && committed >= 0 && committed + parents.size() <= pages.size() * kPageSlots,
        "a sequence has more tokens than its pages hold");
    const int pending = int(parents.size());
    require(fresh >= 1 && fresh <= pending, "fresh rows must be among the uncommitted ones");
    int trunk = 0;  // leading uncommitted slots that simply continue the sequence
    for (int node = 0; node < pending; ++node) {
      require(parents[node] >= -1 && parents[node] < node, "a row's parent must come before it");
      if (trunk == node && parents[node] == node - 1) ++trunk;
    }
    for (int node = pending - fresh; node < pending; ++node) {
      std::vector<int> branch;
      int ancestor = node;
      for (; ancestor >= trunk; ancestor = parents[ancestor]) branch.push_back(committed + ancestor);
      std::reverse(branch.begin(), branch.end());
      rows.push_back({index, committed + node, committed + ancestor + 1, std::move(branch)});
    }
  }
  count = int(rows.size());
}

}  // namespace foredraft
