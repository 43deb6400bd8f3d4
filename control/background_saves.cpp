#include "control/background_saves.h"

#include <fcntl.h>

#include <filesystem>

#include "control/roster.h"
#include "control/system.h"
#include "core/error.h"

namespace plait {

std::optional<std::string> folder_being_saved(const Roster& roster) {
  for (const Seat& seat : roster) {
    if (seat.pulse.has_save()) {
      return std::filesystem::path(seat.pulse.save().draft()).parent_path().string();
    }
  }
  return std::nullopt;
}

std::optional<std::string> folder_of_incomplete_save(const Roster& roster) {
  std::string checked_draft;
  for (const Seat& seat : roster) {
    if (!seat.pulse.has_save() || seat.pulse.save().draft() == checked_draft) continue;
    checked_draft = seat.pulse.save().draft();
    const std::filesystem::path draft = checked_draft;
    // NFS remembers a name that has gone, until the folder is opened again.
    const Descriptor folder(open(draft.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    std::error_code unreadable;
    if (std::filesystem::exists(draft, unreadable)) return draft.parent_path().string();
  }
  return std::nullopt;
}

void report_lost_save(const Roster& roster, Verdict& verdict) {
  const std::optional<std::string> folder = folder_of_incomplete_save(roster);
  if (!folder) return;
  if (!verdict.report.empty()) verdict.report += '\n';
  verdict.report +=
      text("{}{} was not completed; any earlier checkpoint there is intact", kLostSave, *folder);
  verdict.status = std::max(verdict.status, 1);
}

}  // namespace plait
